# The segmentation cGAN on ISPRS Vaihingen, as downloaded and unzipped:
#   cascadegan fit --config vaihingen --data.root DIR
seed_everything: 0
trainer:
  default_root_dir: runs/vaihingen
  max_epochs: 40
  log_every_n_steps: 10
model:
  class_path: cascadegan.SegmentationGAN
  init_args:
    generator: guided
    encoder: convnext_atto.d2_in1k
    encoder_lr_scale: 0.2
    adversarial_weight: 0.02
    perceptual_weight: 0.5
    cross_entropy_weight: 1
    dice_weight: 1
    loss_stride: 2
    lr: 2.0e-3
    discriminator_lr: 2.0e-4
    betas: [0.9, 0.999]
    weight_decay: 0.01
    warmup: 0.05
    lr_schedule: linear
    decay_start: 0.3
    ema_decay: 0.99
data:
  class_path: cascadegan.ISPRSDataModule
  init_args:
    city: vaihingen
    bands: irrg
    crop: 512
    batch_size: 8
    batches_per_epoch: 500
