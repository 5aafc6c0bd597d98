# A paper's results section:  rapf sweep examples/paper.yaml
# Each `dataset` names a cache that `rapf extract` or `rapf import cars-clip-b32.npz` made. See docs/sweeps.md.
# The commented lines need CIFAR-100, which is downloaded and encoded, or files of your own.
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
  # CIFAR-100:
  #   extract: {dataset: cifar100, templates: ["a good photo of a {}.", "a bad photo of a {}."]}
  #   scenarios:
  #     B0 Inc10: {base: 0, increment: 10}

rows:
  # L2P: {log: logs/l2p.log}
  # PROOF: {paper: PROOF}
  # Their method:
  #   source: Their paper, Table 1
  #   quote: {DTD: {B7 Inc10: {avg: 75.0, last: 67.5 ± 0.4}}}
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
