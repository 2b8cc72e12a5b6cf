"""`Sharding` by itself. test_boxes.py compares its arithmetic with torch's."""

import pytest

from bridge.core.box import Box
from bridge.core.errors import InvalidValue
from bridge.core.sharding import MeshSpec, ShardDim, Sharding

MESH = MeshSpec((4, 5, 6, 7), (2, 2), ("dp", "tp"))


def test_replicas_are_in_the_same_order_for_every_box():
    sharding = Sharding((5, 3), MESH, (None, ShardDim(0)))
    assert sharding.holders() == ((Box((0, 0), (3, 3)), (4, 6)), (Box((3, 0), (5, 3)), (5, 7)))
    assert sharding.shard_group(7) == (6, 7)


def test_a_rank_outside_the_mesh_holds_nothing():
    sharding = Sharding((5, 3), MESH, (None, ShardDim(0)))
    assert sharding.shard(0) is None
    assert sharding.boxes(0) == []


@pytest.mark.parametrize("nested", [True, False])
def test_the_shards_shapes_tell_what_a_strided_placement_means(nested):
    mesh = MeshSpec(range(6), (3, 2), ("dp", "tp"))
    sharding = Sharding((7,), mesh, (ShardDim(0, 2), ShardDim(0)), nested)
    other = sharding._replace(nested=not nested)
    shapes = {at: sharding.shard_at(at).shape for at in mesh.coordinates().values()}
    assert sharding.is_ambiguous()
    assert other.fitted_to(shapes) == sharding
    with pytest.raises(InvalidValue, match=r"shards of shapes \(4,\) are not"):
        sharding.fitted_to({(0, 0): (4,)})


def test_a_mesh_from_a_files_coordinates_does_not_list_its_ranks():
    mesh = MeshSpec.spanning([(0, 1), (2**40 - 1, 0)])
    assert mesh.shape == (2**40, 2)
    assert Sharding((4,), mesh, (None, ShardDim(0))).shard_at((0, 1)).shape == (2,)
