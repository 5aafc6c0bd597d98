"""A whole method: ridge regression of one-hot labels, from running sums. It can take more rows of a known class.

rapf sweep --method ncm,least_squares.py:LeastSquares --set LeastSquares.ridge=0.01,1
rapf learn pets.h5 january/ --method least_squares.py:LeastSquares
"""

import torch
from torch.nn.functional import normalize, one_hot, pad

import rapf


class LeastSquares(rapf.Learner):
    ridge: float = 0.1

    merges = True  # a task may bring more rows of a known class
    uses_text = "never"

    def learn(self, task):
        x = normalize(task.x)
        identity = torch.eye(x.shape[1], device=self.device)
        if task.number == 0:
            self.gram = self.ridge * identity  # [width, width]
            self.sums = x.new_zeros(x.shape[1], 0)  # [width, classes so far]

        targets = one_hot(task.y, task.classes_so_far).float()
        new_classes = task.classes_so_far - task.old_classes
        self.gram = self.gram + x.T @ x
        self.sums = pad(self.sums, (0, new_classes)) + x.T @ targets
        self.weights = torch.linalg.solve(self.gram, self.sums)
        task.figures["squared_error"] = (x @ self.weights - targets).square().mean()  # stored with the result

    def scores(self, x):
        return normalize(x) @ self.weights

    def trained_weights(self):
        return self.weights.numel()
