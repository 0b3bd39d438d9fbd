from spanwatch.common.maps import BoundedMap, Index, SavedMap


def test_the_oldest_make_room_by_weight_and_what_is_put_again_is_new():
    dropped = []
    words = BoundedMap(6, weigh=len, on_drop=lambda key, value: dropped.append(key))
    assert [words.put(key, value) for key, value in [(1, "ab"), (2, "cd"), (1, "efg"), (3, "hi")]] == [0, 0, 0, 1]
    assert (words.take(1), list(words), words.weight, dropped) == ("efg", [3], 2, [2])


def test_a_flood_of_expendable_items_leaves_half_of_the_room_to_the_others():
    numbers = BoundedMap(10, expendable=lambda number: number >= 100)
    for number in (*range(10), *range(100, 200)):
        numbers.put(number, number)
    assert list(numbers) == [5, 6, 7, 8, 9, 195, 196, 197, 198, 199]


def test_items_expire_from_the_oldest_on():
    times = BoundedMap(expires=lambda time: time + 10)
    for time in 1, 2, 3:
        times.put(time, time)
    times.expire(12)
    assert (list(times), times.due) == ([3], 13)


def test_a_saved_map_tells_each_change_once_and_a_restored_item_is_none():
    words = SavedMap(str.encode, bytes.decode, 2)
    words.restore("a", b"old")
    assert words.changed() == []
    words.put("b", "one")
    words.put("c", "two")
    assert {key: words.dump(key) for key in words.changed()} == {"a": None, "b": b"one", "c": b"two"}
    assert words.changed() == []


def test_a_group_goes_with_its_last_item():
    index = Index()
    index.add("trace", "run", 1)
    assert (index.of("trace"), index.of("other")) == ([1], [])
    index.remove("trace", "run")
    assert not index
