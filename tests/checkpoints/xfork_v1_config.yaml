init_from: null
seed_everything: 0
model:
  class_path: cascadegan.XFork
  init_args:
    g1_width: 1
    discriminator_width: 1
    use_map: false
    l1_weight: 100.0
    lr: 0.02
    discriminator_lr: null
    betas:
    - 0.5
    - 0.999
    weight_decay: 0.0
    lr_schedule: constant
    decay_start: 0.5
    warmup: 0.0
    gan_loss: bce
    ema_decay: null
    gradient_clip_val: null
    accumulate_grad_batches: 1
    sync_batchnorm: false
    compile: false
data:
  class_path: cascadegan.CVUSADataModule
  init_args:
    root: null
    val: null
    test: null
    layout: null
    direction: aerial_to_street
    size:
    - 32
    - 32
    cvusa_crop: true
    panorama: false
    crop: 0.875
    val_fraction: 0.05
    generated_scenes: 8
    batch_size: 2
    num_workers: null
scores:
  metrics: []
  classifier: null
  features: null
  lpips: null
  dino: null
checkpoints:
  monitor: null
  every_minutes: 30.0
  keep_every_epoch: false
stopping:
  threshold: null
  patience: null
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: 32-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: -1
  min_epochs: null
  max_steps: 24
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 99
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs/xfork
  enable_autolog_hparams: true
  model_registry: null
