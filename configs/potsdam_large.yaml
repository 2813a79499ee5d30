# The networks of landcover_large on ISPRS Potsdam, as downloaded and unzipped:
#   cascadegan fit --config potsdam_large --data.root DIR
seed_everything: 0
trainer:
  default_root_dir: runs/potsdam_large
  max_epochs: 40
  log_every_n_steps: 10
model:
  class_path: cascadegan.SegmentationGAN
  init_args:
    generator: guided
    width: 128
    encoder: convnext_tiny.fb_in22k
    own_normalisation: true
    encoder_lr_scale: 0.05
    frozen_encoder: vit_base_patch14_dinov2.lvd142m
    adversarial_weight: 0
    perceptual_weight: 0
    loss_stride: 2
    lr: 2.0e-3
    betas: [0.9, 0.999]
    weight_decay: 0.01
    warmup: 0.05
    lr_schedule: linear
    decay_start: 0.3
    ema_decay: 0.99
data:
  class_path: cascadegan.ISPRSDataModule
  init_args:
    city: potsdam
    bands: rgb
    crop: 512
    batch_size: 8
    batches_per_epoch: 500
