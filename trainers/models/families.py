"""The one question that is asked of a robot model whatever its family."""

from registry.schema import OpenVLAOFTConfig, RobotModel
from trainers.core.leaves import Leaf
from trainers.models.openvla import architecture as openvla
from trainers.models.pi0 import table as pi0
from trainers.models.pi0.architecture import Architecture


def leaves_of(model: RobotModel) -> list[Leaf]:
    if isinstance(model, OpenVLAOFTConfig):
        return openvla.leaf_table(model)
    return pi0.leaf_table(Architecture.from_config(model), model.freeze)
