from rapf.incremental.rapf.method import PRESETS as PRESETS
