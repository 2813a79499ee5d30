# The ablations of Singh, Briassouli and Popa (VISAPP 2022), on Model 1.
#   cascadegan sweep --config ablations --data.root DIR
title: Ablations of the cascade
base: cvusa
seeds: [0]
variants:
  "A: G1": {model.ablation: A}
  "B: G1, G2": {model.ablation: B}
  "C: G1, G3": {model.ablation: C}
  "D: G1, G2, G3": {model.ablation: D}
  "D without the street map": {model.ablation: D, model.use_map: false}
