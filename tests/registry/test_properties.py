"""What must hold for any valid config."""

import json
import types
from typing import Literal, get_args, get_origin

import attrs
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import registry
from registry import diff, overrides, snapshot
from registry.codegen import variant_source
from registry.schema.fields import members
from robots import Camera, Joint, Robot, catalog

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

TEXT = st.text(max_size=8) | st.sampled_from(
    ["a b", "x=1", "[1]", "1e-4", "true", "`|<b>\n", "-x", "\u2028", "a.json", "{"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TEXT,
    lambda x: st.lists(x, max_size=2) | st.dictionaries(TEXT, x, max_size=2),
    max_leaves=4,
)
JOINTS = st.lists(
    st.builds(Joint, TEXT, kind=st.sampled_from(["position", "gripper"])),
    min_size=1,
    max_size=2,
    unique_by=lambda joint: joint.name,
)
OWN_ROBOTS = st.builds(
    Robot,
    name=TEXT,
    state=JOINTS,
    actions=JOINTS,
    cameras=st.just([Camera("top", "base_0_rgb")]),
    control_hz=st.integers(1, 50),
)
KNOWN_ROBOTS = st.sampled_from([catalog.get(name) for name in catalog.names()])


def values_of(annotation, robots):
    def of(kind):
        if get_origin(kind) is Literal:
            return st.sampled_from(get_args(kind))
        if get_origin(kind) is tuple:
            return st.lists(of(get_args(kind)[0]), max_size=3)
        if get_origin(kind) is dict:
            return st.dictionaries(TEXT, JSON, max_size=2)
        if kind is Robot:
            return robots.map(lambda robot: json.loads(json.dumps(attrs.asdict(robot))))
        plain = {
            bool: st.booleans(),
            int: st.integers(0, 5000),
            float: st.floats(0, 1) | st.integers(0, 3),
            types.NoneType: st.none(),
        }
        return plain.get(kind, TEXT.filter(lambda text: text != "None"))  # on a command line, that word means None

    return st.one_of(*map(of, members(annotation)))


@st.composite
def variants(draw, robots=KNOWN_ROBOTS | OWN_ROBOTS):
    """An entry, and the same with some fields set at random."""
    config = base = registry.get(draw(st.sampled_from(registry.names())))
    paths = draw(
        st.lists(st.sampled_from([*overrides.value_types(), *["lr_schedule.type", "data.robot"] * 4]), max_size=10)
    )
    for path in paths:
        value = draw(values_of(overrides.value_types()[path], robots))
        try:
            config = registry.with_values(config, {path: value})
        except registry.ConfigError:
            continue
    return base, config


configs = variants().map(lambda pair: pair[1])


@seeded
@given(configs)
def test_a_config_survives_json_the_flat_form_and_its_snapshot(config):
    flat = registry.flatten(config)
    assert registry.from_json("\ufeff" + registry.to_json(config).replace("\n", "\r\n")) == config
    assert registry.with_values(registry.TrainConfig(name="other"), flat) == config
    assert snapshot.parse(snapshot.render(flat).replace("\n", "\r\n"), "snapshot") == flat


@seeded
@given(configs, configs)
def test_applying_a_diff_gives_its_other_side(old, new):
    changes = diff.changes(registry.flatten(old), registry.flatten(new))
    assert diff.apply(old, changes) == new
    assert (registry.fingerprint(old) != registry.fingerprint(new)) == any(change.affects_results for change in changes)
    assert [change.affects_results for change in changes] == sorted(
        (change.affects_results for change in changes), reverse=True
    )


@seeded
@given(variants())
def test_every_spelling_of_the_overrides_gives_the_same_config(pair):
    base, config = pair
    changes = diff.changes(registry.flatten(base), registry.flatten(config))
    values = {change.path: change.new for change in changes if change.absent != "new"}
    nested = {}
    for path, value in values.items():
        *parents, name = path.split(".")
        section = nested
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value

    spellings = [
        [f"--{path}={value}" for path, value in values.items()],
        [f"{overrides.flag(path)}={value}" for path, value in values.items()],
        [f"{path}={value}" for path, value in values.items()],
        [f"++{path}={value}" for path, value in values.items()],
        [f"--{name}={value}" for name, value in nested.items()],
        [json.dumps(values)],
        [json.dumps(nested)],
    ]
    if not any(str(value).startswith("--") for value in values.values()):
        spellings.append([word for path, value in values.items() for word in (overrides.flag(path), str(value))])
    for args in spellings:
        assert registry.override(base, args) == config, args


@seeded
@given(variants(KNOWN_ROBOTS))
def test_printed_python_builds_the_variant(pair):
    base, config = pair
    source = variant_source(base, config, f"registry.get({base.name!r})")
    scope = {}
    exec(source.replace("registry.register(", "result = (lambda config: config)("), scope)
    assert scope["result"] == config


def test_whole_numbers_and_floats_have_one_fingerprint():
    base = registry.get("pi05_libero")
    assert len({registry.fingerprint(attrs.evolve(base, ema_decay=zero)) for zero in (0, 0.0, -0.0)}) == 1
