"""Whatever a probe allows, a difference that no named change accounts for still fails."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bitwatch import UserError, compare_pte
from bitwatch.probes.files import flatbuffer
from bitwatch.probes.pte.diff.compare import compare_programs
from bitwatch.probes.pte.reader.methods import read_program
from bitwatch.probes.pte.reader.program import JUMP, Blob, Value

from support import PTE, findings

PORTABLE_PAIRS = [
    "port/base port/weight_1ulp",
    "port/base port/swap",
    "port/leaky01 port/leaky02",
    "port/sub_ab port/sub_ba",
    "port/rank2 port/rank3",
    "more/port_chain more/port_chain_sigmoid",
    "more/port_qk more/port_qk_reordered",
    "more/port_skip_input more/port_skip_hidden",
    "xnn/base port/base",
]
XNNPACK_PAIRS = [
    "xnn/base xnn/weight_big",
    "xnn/base xnn/half",
    "xnn/base xnn/erf",
    "xnn/sub_ab xnn/sub_ba",
    "more/xnn_chain more/xnn_chain_sigmoid",
    "more/xnn_int8 more/xnn_int8_recalibrated",
    "more/xnn_times_quarter more/xnn_times_whole",
]


def kinds(old, new):
    return {kind for change in compare_programs(old, new) for kind in (change.kind, *change.also)}


def further_kinds(pair, tamper, prepare=lambda method: None):
    """Those that the tampering adds to what the healthy pair needs allowed."""
    old, new = (read_program(PTE / f"{name}.pte") for name in pair.split())
    for program in (old, new):
        prepare(program.methods["forward"])
    allowed = kinds(old, new)
    assert allowed and "other" not in allowed
    tamper(new.methods["forward"])
    return kinds(old, new) - allowed


def read_another_value_at_the_same_address(method):
    op, name = next((op, name) for op in method.ops for name, value in op.inputs.items() if value in written(method))
    op.inputs[name] = replace(op.inputs[name])


def written(method):
    return [value for op in method.ops for value in op.outputs]


def write_over_what_is_read(method):
    op = method.ops[-1]
    op.outputs[0].place = next(value.place for value in op.inputs.values() if value.place)


def write_beyond_the_arena(method):
    method.outputs[0].root.place = (1, method.arenas[0])


def skip_instructions(method):
    method.ops[-1].instruction += 5


def take_an_output_for_an_input(method):
    method.partitions[-1].ops[-1].outputs[0].traits["external"] = "input"


def pass_another_argument(method):
    method.partitions[0].arguments.append(Value("int", 3))


@pytest.mark.parametrize("pair", PORTABLE_PAIRS)
@pytest.mark.parametrize("tamper", [write_over_what_is_read, write_beyond_the_arena])
def test_a_plan_of_memory_that_corrupts_is_no_mere_change_of_memory(pair, tamper):
    assert "other" in further_kinds(pair, tamper)


@pytest.mark.parametrize("pair", PORTABLE_PAIRS[:-1])
@pytest.mark.parametrize("tamper", [read_another_value_at_the_same_address, skip_instructions])
def test_values_and_instructions_beside_each_kind(pair, tamper):
    assert further_kinds(pair, tamper) == {"other"}


@pytest.mark.parametrize("pair", XNNPACK_PAIRS)
@pytest.mark.parametrize("tamper", [take_an_output_for_an_input, pass_another_argument])
def test_a_delegates_edge_beside_each_kind(pair, tamper):
    assert further_kinds(pair, tamper) == {"other"}


def test_a_delegates_arguments_in_another_order():
    assert further_kinds("xnn/base xnn/half", lambda method: method.partitions[0].arguments.reverse()) == {"other"}


@pytest.mark.parametrize("pair", ["vk/leaky01 vk/leaky02", "vk/base vk/force_fp16", "vk/base vk/erf"])
def test_vulkan_tensors_that_are_alive_together_share_no_object(pair):
    def tamper(method):
        op = next(op for op in method.ops[::-1] if op.inputs["0"].place and op.outputs[0].place)
        op.outputs[0].place = op.inputs["0"].place

    assert "other" in further_kinds(pair, tamper)


def test_a_scalar_does_not_account_for_a_tensor_that_moved():
    def move(method):
        method.outputs[0].place = (1, method.arenas[0] - 64)

    assert further_kinds("port/leaky01 port/leaky02", move, lambda method: method.arenas.insert(0, 1 << 20)) == {
        "memory"
    }


def test_an_added_op_does_not_account_for_a_split_elsewhere_or_a_jump_that_falls_short():
    def split(method):
        method.ops[-1].instruction += 1

    def keep_the_old_distance(method):
        next(op for op in method.ops if op.name == JUMP).inputs["distance"].literal += 1

    assert further_kinds("more/xnn_chain more/xnn_chain_sigmoid", split) == {"delegation"}
    assert further_kinds("more/port_map more/port_map_abs", keep_the_old_distance) == {"wiring"}


def test_a_loops_counter_is_not_any_number_that_starts_alike():
    def freeze(method):
        op = next(op for op in method.ops if "select" in op.name)
        op.inputs["2"] = replace(op.inputs["2"])

    assert "wiring" in further_kinds("more/port_map more/port_map_abs", freeze)


def test_two_states_that_start_alike_are_still_two():
    def read_a_copy(method):
        method.ops[0].inputs["0"] = replace(method.ops[0].inputs["0"])

    assert further_kinds("more/port_state0 more/port_state1", read_a_copy) & {"other", "wiring"}


def test_options_that_changed_places_between_delegate_calls():
    def give_options(method):
        for number, partition in enumerate(method.partitions):
            partition.settings["mode"] = str(number)

    old, new = (read_program(PTE / "xnn/erf.pte") for _ in range(2))
    for program in (old, new):
        give_options(program.methods["forward"])
    first, second = new.methods["forward"].partitions
    first.settings, second.settings = second.settings, first.settings
    first.ops[1].inputs["stride_width"].literal = 3
    assert kinds(old, new) == {"argument", "setting"}


def test_scales_that_are_gone_or_fewer():
    def scaled(method):
        return next(value for value in method.values if "scales" in value.constants).constants

    def shorten(method):
        scaled(method)["scales"] = replace(scaled(method)["scales"], shape=(1,))

    for tamper in (lambda method: scaled(method).pop("scales"), shorten):
        old, new = (read_program(PTE / "more/xnn_int8.pte") for _ in range(2))
        tamper(new.methods["forward"])
        new.methods["forward"].ops[1].inputs["flags"].literal = 1
        assert kinds(old, new) == {"argument", "quantization"}


def test_a_further_output_does_not_account_for_the_others():
    old, new = (read_program(PTE / "more/port_two_outputs.pte") for _ in range(2))
    method = new.methods["forward"]
    method.outputs.insert(0, method.inputs[0])
    assert kinds(old, new) - {"other"} == {"method"}
    method.outputs[1] = method.outputs[2]
    assert "wiring" in kinds(old, new)


def test_a_weight_is_not_allowed_as_the_constant_method_that_also_returns_it():
    old, new = (read_program(PTE / "more/port_lists.pte") for _ in range(2))
    for program, number in ((old, 1), (new, 2)):
        [table] = program.methods["table"].outputs
        table.constants["data"] = replace(table.constants["data"], blob=Blob(np.int64([number] * 4).data, "inline"))
        program.methods["forward"].ops[-1].inputs["weight"] = Value("tensor", None, (), table.traits, table.constants)
        program.methods["forward"] = program.methods.pop("forward")  # now the last
    assert kinds(old, new) == {"constant_method", "constant"}


def fields_of(path, monkeypatch):
    """Where the file has each whole number, outside its delegates."""
    found, read = [], flatbuffer._Decoder._value

    def noting(self, at, kind):
        value = read(self, at, kind)
        if self._schema.root == "Program" and kind in ("u32", "i32", "i8", "[i32]"):
            found.extend(range(self._follow(at) + 4, len(self._data), 4)[: len(value)] if kind[0] == "[" else [at])
        return value

    with monkeypatch.context() as patch:
        patch.setattr(flatbuffer._Decoder, "_value", noting)
        read_program(path)
    return found


@pytest.mark.parametrize("pair", ["port/sub_ab port/sub_ba", "port/rank2 port/rank3", "port/leaky01 port/leaky02"])
def test_a_patched_byte_that_fails_alone_fails_beside_an_allowed_change(pair, monkeypatch):
    paths = [PTE / f"{name}.pte" for name in pair.split()]
    old, new = map(read_program, paths)
    allowed, whole, chance, failed = kinds(old, new), paths[1].read_bytes(), random.Random(0), 0
    for at in chance.choices(fields_of(paths[1], monkeypatch), k=60):
        patched = bytearray(whole)
        patched[at] ^= chance.choice([1, 2, 4, 16, 64])
        (path := Path(f"{at}-{patched[at]}.pte")).write_bytes(patched)
        try:
            program = read_program(path)
        except UserError:
            continue
        if kinds(new, program) - allowed:
            assert kinds(old, program) - allowed, at
            failed += 1
    assert failed > 15


def test_from_files_to_the_verdict():
    whole = (PTE / "port/leaky02.pte").read_bytes()
    method = read_program(PTE / "port/leaky02.pte").methods["forward"]
    first, second = (np.uint32(value.place[1]).tobytes() for value in (method.ops[0].outputs[0], method.inputs[0]))
    arena = np.uint32(1).tobytes()
    Path("overlap.pte").write_bytes(whole.replace(second + arena, first + arena).replace(arena + second, arena + first))
    allow = ["argument", "constant", "memory"]
    assert compare_pte(PTE / "port/leaky01.pte", PTE / "port/leaky02.pte", allow=allow).exit_code == 0
    [result] = compare_pte(PTE / "port/leaky01.pte", "overlap.pte", allow=allow).results
    assert (result.status, "still needed" in findings(result, "other")) == ("mismatch", True)
