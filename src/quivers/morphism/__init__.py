"""Programs as `torch.nn.Module`s: densities, forward draws and composition."""

from quivers.model.arrows import Space
from quivers.morphism.binding import Binding
from quivers.morphism.module import Morphism, identity

__all__ = ["Binding", "Morphism", "Space", "identity"]
