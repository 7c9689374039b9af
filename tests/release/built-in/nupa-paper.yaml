# Our reading of the setting of arXiv:2601.09706, sized for one GPU. It has not yet been run to its end.
# From the paper: GPT-2's architecture from scratch, NUPA with up to 7 digits, and the GRU encoder.
# Ours: the sizes, the budget, the optimizer, the task list and the loss weights.
format_version: 1
backbone:
  model_type: gpt2
  config:
    n_layer: 12
    n_embd: 768
    n_head: 12
    n_positions: 1024
    attn_pdrop: 0.0  # streamed data leaves nothing to overfit
    embd_pdrop: 0.0
    resid_pdrop: 0.0
method:
  name: numvalue
  encoder: gru
  encoder_size: 256
data:
  nupa: {tasks: base, min_length: 1, max_length: 7}
  length_pool: 2
training:
  max_steps: 20000
  per_device_train_batch_size: 256
  gradient_accumulation_steps: 2
  learning_rate: 6.0e-4
  adam_beta2: 0.95
  weight_decay: 0.1
  warmup_steps: 0.02
  lr_scheduler_type: cosine
  bf16: true
  save_steps: 0.05
  per_device_eval_batch_size: 256
eval:
  per_length: 100
  periodic_items: 2048
