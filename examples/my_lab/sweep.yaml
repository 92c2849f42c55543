command: [train, stack_cups, "${args}"]
method: grid
metric: {name: val_action_error, goal: minimize}
parameters:
  lr_schedule.peak_lr:
    values: [1e-4, 1e-3]
  data:
    parameters:
      use_delta_joint_actions:
        values: [true, false]
