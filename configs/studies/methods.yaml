# Tables 5 and 6 of Singh, Briassouli and Popa (VISAPP 2022). For table 5's scores add
# --scores.classifier alexnet_places365.pth.tar, or a timm model.
#   cascadegan sweep --config methods --data.root DIR
title: Methods for street views
base: cvusa
seeds: [0]
variants:
  pix2pix: {model.ablation: A}
  Zhai et al.: {config: zhai}
  X-Fork: {config: xfork}
  X-Seq: {config: xseq}
  SelectionGAN: {config: selectiongan}
  Model 1: {}
