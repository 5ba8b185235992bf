"""What may happen to a world between two jobs. Each returns whether it found something to happen to."""

from tests.simulator.theory import kind_of


def _files(world):
    found = [(disk, name, file) for disk in world.disks_in_use() for name, file in sorted(disk.files().items())]
    return [each for each in found if kind_of(each[1]) != "foreign"]


def pick_file(world, random):
    """A kind of file first, so that the rare kinds get their share."""
    files = [each for each in _files(world) if each[2].data]
    if not files:
        return None
    kind = random.choice(sorted({kind_of(name) for _, name, _ in files}))
    return random.choice([each for each in files if kind_of(each[1]) == kind])


def damage(world, random, disk, name, how):
    file = disk.files()[name]
    data = bytearray(file.data)
    if how == "missing file":
        disk.set(name, None)
    elif how == "bit rot" and data:
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)
        file.damage(bytes(data))
    else:
        file.damage(bytes(data[: random.choice((0, random.randrange(len(data) or 1), len(data) - 1))]))
    world.hurt(disk)
    world.tell(f"{how}: {name} on {disk.name}")


def _damaging(how):
    def fault(world, random):
        if found := pick_file(world, random):
            damage(world, random, *found[:2], how)
        return bool(found)

    return fault


def _content(name):
    """The kind of file that `name` is, or was to become."""
    return kind_of(name.rsplit(".", 2)[0] if name.endswith(".tmp") else name)


def swap_files(world, random):
    first = pick_file(world, random)
    # Documents of one kind vouch for themselves, so a swap of notes or guards is no damage.
    others = [
        each
        for each in _files(world)
        if first
        and each[2].data != first[2].data
        and (_content(each[1]) == _content(first[1])) != (_content(first[1]) in ("note", "guard"))
    ]
    if not others:
        return False
    second = min(others, key=lambda each: (len(each[2].data) != len(first[2].data), random.random()))
    data = first[2].data
    first[2].damage(second[2].data)
    second[2].damage(data)
    world.hurt(first[0])
    world.hurt(second[0])
    world.tell(f"swapped {first[1]} on {first[0].name} and {second[1]} on {second[0].name}")
    return True


def _spare(world):
    number = 0
    while f"spare{number}" in (*world.disks, *world.placement):
        number += 1
    return f"spare{number}"


def replace_node(world, node, other=None):
    other = other or _spare(world)
    world.placement = [other if each == node else each for each in world.placement]


def lose_node(world, random):
    replace_node(world, random.choice(world.placement))
    return True


def return_node(world, random):
    away = sorted(world.disks.keys() - {*world.placement, "shared"})
    if not away:
        return False
    if random.random() < 0.3 and len(world.placement) < 6:
        world.placement.append(random.choice(away))
    else:
        replace_node(world, random.choice(world.placement), random.choice(away))
    return True


def shuffle(world, random):
    before = list(world.placement)
    random.shuffle(world.placement)
    return world.placement != before


def resize(world, random):
    size = len(world.placement)
    if size > 1 and random.random() < (0.6 if size <= world.setup.ranks else 0.9):
        world.placement.pop(random.randrange(size))
    else:
        world.placement.insert(random.randint(0, size), random.choice([*world.placement, _spare(world)]))
    return True


def cut_power(world, random):
    """Some time after a job has ended, and on some of the nodes."""
    disks = [disk for disk in world.disks_in_use() if random.random() < 0.7]
    for disk in disks:
        disk.cut_power(random, random.choice((0, 0.5)))
    world.tell(f"power cut on {[disk.name for disk in disks]}")
    return bool(disks)


def lose_folders(world, random):
    """As in a careless copy of the run, from one disk or from all."""
    lost = random.choice((("commits/",), ("notes/",), ("commits/", "notes/")))
    lost += ("relume-events",) * (random.random() < 0.5)
    disks = world.disks_in_use()
    disks = disks if random.random() < 0.5 else [random.choice(disks)]
    doomed = [(disk, name) for disk, name, _ in _files(world) if disk in disks and name.startswith(lost)]
    for disk, name in doomed:
        disk.set(name, None)
        world.hurt(disk)
    world.tell(f"lost {lost} on {[disk.name for disk in disks]}")
    return bool(doomed)


DAMAGES = ("bit rot", "truncated file", "missing file")
BETWEEN_JOBS = {
    **{how: _damaging(how) for how in DAMAGES},
    "swapped files": swap_files,
    "lost record folders": lose_folders,
    "lost node": lose_node,
    "stale node returns": return_node,
    "shuffled job": shuffle,
    "resized job": resize,
    "power cut between jobs": cut_power,
}
