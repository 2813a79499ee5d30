# The comparison of Sangeetha et al. (2024). For ISPRS add --base potsdam or --base vaihingen.
#   cascadegan sweep --config segmenters --data.root DIR
title: The segmentation cGAN and its baselines
base: landcover
seeds: [0, 1, 2]
variants:
  cGAN: {}
  cGAN without the adversary: {model.adversarial_weight: 0}
  The paper's losses: {config: paper_losses}
  U-Net: {config: no_adversary, model.generator: smp_unet}
  FCN: {config: no_adversary, model.generator: fcn}
  DeepLabV3+: {config: no_adversary, model.generator: deeplab}
  PSPNet: {config: no_adversary, model.generator: pspnet}
  SegNet: {config: no_adversary, model.generator: segnet}
