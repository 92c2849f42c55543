"""The ALOHA paper's simulator: gym-aloha's scenes, driven by MuJoCo alone. It renders only when it is asked to."""

import atexit
import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from robots.errors import UserError
from robots.sim import aloha_tasks, opengl
from robots.sim.interface import Rules, Simulator, Transition
from robots.suites import Suite

_ARM_AT_REST = (0, -0.96, 1.16, 0, -0.3, 0, 0.02239, -0.02239)  # six joints and two fingers
_FINGER_CLOSED, _FINGER_TRAVEL = 0.01844, 0.058 - 0.01844
_PHYSICS_STEPS = 10
_WELD_TORQUE = 20  # from MuJoCo 3 on, the default of 1 lets the script's wrists sag


@functools.cache
def _mujoco() -> Any:
    with opengl.chosen():
        return importlib.import_module("mujoco")


@functools.cache
def _model(name: str) -> Any:
    file = importlib.metadata.distribution("gym-aloha").locate_file(f"gym_aloha/assets/bimanual_viperx_{name}.xml")
    model = _mujoco().MjModel.from_xml_path(str(file))
    model.eq_data[:, -1] = _WELD_TORQUE
    return model


@functools.cache
def _renderer(name: str) -> Any:
    """A scene's renderer. It lives as long as the process, since closing one can spoil the pictures of another."""
    renderer = _mujoco().Renderer(_model(name), 480, 640)
    atexit.register(renderer.close)
    return renderer


class _Scene:
    """One of gym-aloha's files, in motion."""

    def __init__(self, name: str) -> None:
        self._name, self.model = name, _model(name)
        self.data = _mujoco().MjData(self.model)
        self._geoms = [self.model.geom(number).name for number in range(self.model.ngeom)]

    def reset(self, objects: np.ndarray) -> None:
        _mujoco().mj_resetData(self.model, self.data)
        self.data.qpos[:] = np.hstack([2 * _ARM_AT_REST, *((*position, 1, 0, 0, 0) for position in objects)])
        _mujoco().mj_forward(self.model, self.data)

    def step(self, joints: np.ndarray, grippers: np.ndarray) -> None:
        """Drive each arm's actuators for one tick. An arm whose wrist is led has no `joints`."""
        fingers = _FINGER_CLOSED + grippers * _FINGER_TRAVEL
        self.data.ctrl[:] = np.column_stack([joints, fingers, -fingers]).ravel()
        _mujoco().mj_step(self.model, self.data, _PHYSICS_STEPS)
        _mujoco().mj_forward(self.model, self.data)  # contacts and poses would lag behind by a step

    def state(self) -> np.ndarray:
        """The six joints and the gripper of each arm, [2, 7]."""
        arms = self.data.qpos[:16].reshape(2, 8)
        return np.column_stack([arms[:, :6], (arms[:, 6] - _FINGER_CLOSED) / _FINGER_TRAVEL])

    def touches(self, one: str, other: str) -> bool:
        pairs = [(self._geoms[a], self._geoms[b]) for pair in self.data.contact.geom for a, b in (pair, pair[::-1])]
        return any(a.startswith(one) and b.startswith(other) for a, b in pairs)

    def picture(self, camera: str) -> np.ndarray:
        _renderer(self._name).update_scene(self.data, camera)
        return _renderer(self._name).render()


class Aloha(Simulator):
    """Two ViperX arms at a table, seen from above. An action is the target of each joint and gripper."""

    task: ClassVar[aloha_tasks.Task]
    advice = "Check that MUJOCO_GL suits this machine."
    packages = ("mujoco", "gym-aloha")
    expert_steps = aloha_tasks.STEPS

    def __init__(self, suite: Suite, rules: Rules) -> None:
        super().__init__(suite, rules)
        if found := list(self.problems()):
            raise UserError(*found)
        self.instructions, self._scene = (self.task.instruction,), _Scene(self.task.scene)

    @classmethod
    def problems(cls) -> Iterator[str]:
        if not all(map(importlib.util.find_spec, ("mujoco", "gym_aloha"))):
            yield "The ALOHA simulator is not installed. Run `pip install '.[aloha]'` in trainbook's clone."
        yield from opengl.missing_libraries("The ALOHA simulator")

    def reset(self, task: int, rng: np.random.Generator, state: int = 0) -> None:
        self._objects, self._steps = self.task.positions(rng), 0
        self._demonstration: np.ndarray | None = None
        self._scene.reset(self._objects)

    def observe(self) -> dict[str, Any]:
        state, top = self._scene.state().ravel().astype(np.float32), self._scene.picture("top")
        return {"state": state, "images": {"cam_high": top}, "prompt": self.task.instruction}

    def step(self, action: np.ndarray) -> Transition:
        arms, self._steps = action.reshape(2, 7), self._steps + 1
        self._scene.step(arms[:, :6], arms[:, 6])
        if (stage := self.task.stage(self._scene.touches)) == len(self.suite.stages):
            return Transition(1.0, "success", stage=stage)
        return Transition(timed_out=self._steps >= (self.rules.max_steps or aloha_tasks.STEPS), stage=stage)

    def render(self) -> np.ndarray:
        return np.asarray(Image.fromarray(self._scene.picture("angle")).reduce(2))

    def expert_action(self) -> np.ndarray:
        if self._demonstration is None:
            self._demonstration = np.array(list(self._demonstrate()), np.float32)
        return self._demonstration[min(self._steps, aloha_tasks.STEPS - 1)]

    def _demonstrate(self) -> Iterator[np.ndarray]:
        """Lead the wrists along the script in a second scene. The joints' positions there are the expert's actions."""
        scene, grippers = _Scene(f"end_effector_{self.task.scene}"), np.zeros(2)
        scene.reset(self._objects)
        for command in self.task.commands(self._objects):
            yield np.column_stack([scene.state()[:, :6], grippers]).ravel()
            scene.data.mocap_pos[:], scene.data.mocap_quat[:], grippers = command[:, :3], command[:, 3:7], command[:, 7]
            scene.step(np.zeros((2, 0)), grippers)


class TransferCube(Aloha):
    """The right arm picks up a cube, and hands it to the left."""

    task = aloha_tasks.TRANSFER_CUBE


class Insertion(Aloha):
    """The arms pick up a peg and a socket, and join them in the air."""

    task = aloha_tasks.INSERTION
