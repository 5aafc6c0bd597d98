"""Log each epoch's loss and each task's accuracy, on the cache made last or else the bundled sample.

pip install tensorboard
python log_to_tensorboard.py
tensorboard --logdir logs
"""

from torch.utils.tensorboard import SummaryWriter

import rapf

with SummaryWriter("logs") as writer:

    def log(learner, metrics):
        task, losses = metrics["task"], metrics["losses"]
        for epoch, loss in enumerate(losses):
            writer.add_scalar("loss", loss, task * len(losses) + epoch)
        writer.add_scalar("accuracy", metrics["accuracy"], task)
        writer.add_histogram("adapter", learner.adapter.weight, task)

    summary = rapf.run(on_task=log)

print(f"Last: {summary.last.mean:.2f}")
