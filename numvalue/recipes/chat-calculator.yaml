# A calculator head and a small adapter for a pretrained chat model, in about 90 minutes on one CPU core.
format_version: 2
backbone:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
method:
  name: calculator
lora:  # it teaches short replies that restate the sum. Without it, only the head is trained
  r: 16
training:
  max_steps: 800
  per_device_train_batch_size: 2
  learning_rate: 0.001
  adam_beta2: 0.98
  warmup_steps: 0.03
  lr_scheduler_type: linear
  eval_steps: 0.5
  logging_steps: 0.025
  save_steps: 0.05
eval:
  periodic_items: 32
