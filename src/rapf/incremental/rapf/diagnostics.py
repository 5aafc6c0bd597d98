from rapf.incremental.rapf.method import DISTANCE_BINS as DISTANCE_BINS
