# A small segmentation cGAN on generated GeoTIFFs. It needs no download:
#   cascadegan fit --config demo_segmentation
seed_everything: 0
trainer:
  default_root_dir: runs/demo_segmentation
  max_epochs: 5
  log_every_n_steps: 10
model:
  class_path: cascadegan.SegmentationGAN
  init_args:
    generator: unet
    width: 12
    discriminator_width: 8
    perceptual_weight: 0 # its network would need a download
    dice_weight: 2
    lr: 1.0e-2
    discriminator_lr: 5.0e-4
    betas: [0.9, 0.99]
    lr_schedule: linear
    window: 128
    overlap: 32
data:
  class_path: cascadegan.LandCoverDataModule
  init_args:
    generated_scenes: 48
    crop: 64
    balance: 0.8
    batches_per_epoch: 100
