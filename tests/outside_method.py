"""A method that untilt does not know, written with its public names alone."""

import torch

import untilt


class Dampen(untilt.Method):
    """Turns down each head by as much as a scan says that it carries."""

    requires = (untilt.TokenBias,)
    method: str = "dampen"
    heads: int = 3

    def _fit(self, model, bias, guard, seed):
        found, gains = untilt.scan(model, bias, parts=["head"], replacement="zero"), torch.ones(model.head_shape)
        for effect in found.of_kind("head")[: self.heads]:
            gains[effect.part.layer, effect.part.head] = 1 - min(max(effect.effect / found.level, 0), 0.5)
        changes = [
            untilt.Affine(f"blocks.{layer}.attn.hook_z", gain, torch.zeros_like(gain))
            for layer, gain in enumerate(gains)
        ]
        return untilt.within_guard(model, untilt.Fitted(changes, f"Dampened {self.heads} heads."), guard)
