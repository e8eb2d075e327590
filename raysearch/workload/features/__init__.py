"""The features, a file each. A subclass of `Feature` in this folder needs no mention anywhere else."""

import importlib
import pkgutil

from raysearch.workload.block import Block
from raysearch.workload.builder import Builder
from raysearch.workload.feature import Feature, LayerCount, Saver

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")


def _declared(base: type[Feature]) -> set[type[Feature]]:
    """Its subclasses at any depth, but for those that only share code and have no name."""
    found = {kind for kind in base.__subclasses__() if hasattr(kind, "name")}
    return found.union(*map(_declared, base.__subclasses__()))


FEATURES = tuple(
    sorted(
        (kind() for kind in _declared(Feature)),
        key=lambda f: (not f.in_parallel_config, not f.comes_before_savers, f.name),
    )
)
"""In the order in which they are chosen and applied."""
SAVERS = tuple(each for each in FEATURES if isinstance(each, Saver))
IN_LAYERS = tuple(f for f in FEATURES if f.searched and f.acts_on and "optimizer state" not in f.acts_on)
"""The searched features that change what a layer does."""
SAVERS_IN_LAYERS = tuple(each.name for each in IN_LAYERS if isinstance(each, Saver))
LAYER_COUNTS = tuple(each for each in FEATURES if isinstance(each, LayerCount))
_SEARCHED = [each for each in FEATURES if each.searched and not isinstance(each, LayerCount)]


def with_features(b: Builder) -> Block:
    """The builder's block, after each feature has edited the modules that it acts on."""
    kinds = {module.kind for module in b.block}
    acting = [(each, b.kept[each.name]) for each in FEATURES if not each.searched and each.name in b.kept]
    acting += [(each, b.x.column(each.name)) for each in _SEARCHED if kinds.intersection(each.acts_on)]
    acting.sort(key=lambda pair: FEATURES.index(pair[0]))
    # Most layouts have no saver. Finding out what a block reads needs them all.
    acting = [(f, setting) for f, setting in acting if not isinstance(f, Saver) or b.x.may_have(f.name)]
    for feature, setting in acting:
        for module in list(b.block):
            if module.kind in feature.acts_on:
                b.module = module
                feature.transform(b, setting)
    for feature, setting in acting:
        feature.finish(b, setting)
    return b.block
