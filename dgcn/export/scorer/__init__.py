"""A trained model in plain PyG. Every export holds a copy of this package, so it imports nothing from dgcn."""

from .model import Scorer, load

__all__ = ["Scorer", "load"]
