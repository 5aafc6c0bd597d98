# A paper's results section:  rapf sweep examples/paper.yaml
# Each `dataset` names a cache that `rapf extract` or `rapf import cars-clip-b32.npz` made. See docs/sweeps.md.
orders: 3

datasets:
  Stanford Cars:
    dataset: cars-clip-b32
    scenarios:
      B0 Inc14: {base: 0, increment: 14}
      B96 Inc10, 5-shot: {base: 96, increment: 10, shots: 5}
  DTD:
    dataset: dtd-clip-b32
    scenarios:
      B7 Inc10: {base: 7, increment: 10}
      B17 Inc5, 5-shot: {base: 17, increment: 5, shots: 5}

rows:
  Zero-shot CLIP: zero-shot
  GDA: gda
  RAPF: {method: rapf}
  Averaged (ours): {method: ideas.py:Averaged}

ablation:
  datasets: DTD
  rows:
    No fusion: {method: rapf, set: {fusion: none}}
    RAPF's fusion: {method: rapf}
    Averaging: {method: ideas.py:Averaged}
    Averaging, tuned: {method: ideas.py:Averaged, set: {keep: [0.2, 0.4, 0.8]}}

out: [paper/results.tex, paper/results.html]
figures: paper/figures
