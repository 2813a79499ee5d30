# The nine pairings of Singh, Briassouli and Popa (VISAPP 2022). (c) is Model 1, and (i) Model 2.
#   cascadegan sweep --config generators --data.root DIR
title: The nine pairings of G1 and G3
base: cvusa
seeds: [0]
variants:
  "(a) U-Net, U-Net": {model.g1: unet, model.g3: unet}
  "(b) U-Net, ResNet": {model.g1: unet, model.g3: resnet}
  "(c) U-Net, ResU-Net++": {model.g1: unet, model.g3: resunetpp}
  "(d) ResNet, U-Net": {model.g1: resnet, model.g3: unet}
  "(e) ResNet, ResNet": {model.g1: resnet, model.g3: resnet}
  "(f) ResNet, ResU-Net++": {model.g1: resnet, model.g3: resunetpp}
  "(g) ResU-Net++, U-Net": {model.g1: resunetpp, model.g3: unet}
  "(h) ResU-Net++, ResNet": {model.g1: resunetpp, model.g3: resnet}
  "(i) ResU-Net++, ResU-Net++": {model.g1: resunetpp, model.g3: resunetpp}
