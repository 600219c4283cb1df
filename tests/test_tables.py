"""Tables and CSV files in, DataFrames out."""

import io
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdp
from tests.test_importers import arrays

pd = pytest.importorskip("pandas")

HEADER = "state,action,next_state,probability,reward\n"
MACHINE = f"""{HEADER}new,run,new,0.75,1250.5
new,run,usé,0.25,1250.5
usé,run,usé,0.625,600
usé,run,broken,0.375,-2000
usé,repair,new,1,-150
broken,repair,new,1,-1500
"""
MACHINE_P = [[[0.75, 0.25, 0], [0, 0, 0]], [[0, 0.625, 0.375], [1, 0, 0]], [[0, 0, 0], [1, 0, 0]]]
MACHINE_R = [[1250.5, -np.inf], [-375, -150], [-np.inf, -1500]]


def read(text, **options):
    return jaxdp.read_csv(io.StringIO(text), **options)


def table(*rows):
    return pd.DataFrame(rows, columns=HEADER.strip().split(","))


def assert_is_machine(mdp):
    assert jaxdp.labels(mdp).states.tolist() == ["new", "usé", "broken"]
    assert jaxdp.labels(mdp).actions.tolist() == ["run", "repair"]
    assert_array_equal(mdp.R, MACHINE_R)
    assert_array_equal(arrays(mdp)[0], MACHINE_P)


def each_line(change):
    return "".join(change(line) + "\n" for line in MACHINE.splitlines())


EUROPEAN = MACHINE.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": MACHINE,
    "semicolons": MACHINE.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "tabs": MACHINE.replace(",", "\t"),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "byte-order mark": "\N{BYTE ORDER MARK}" + MACHINE,
    "windows": MACHINE.replace("\n", "\r\n"),
    "old mac": MACHINE.replace("\n", "\r"),
    "letter case": MACHINE.replace(HEADER, "State ,ACTION,Next State,Probability,Reward\n"),
    "craam": MACHINE.replace(HEADER, '"idstatefrom","idaction","idstateto",probability,reward\n'),
    "short headers": MACHINE.replace(HEADER, "s,a,s',p,r\n"),
    "blank rows": each_line(lambda line: line + "\n\n,,,,\n  "),
    "title": 'Machine, by state\n"on two\nlines",a 3" pipe\n\n' + MACHINE,
    "separator line": "sep=;\n" + EUROPEAN,
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "spaces": MACHINE.replace(",", " , "),
    "trailing separator": each_line(lambda line: line + ","),
    "other columns": each_line(lambda line: f"note,{line},note"),
    "reversed columns": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "separate accent": MACHINE.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1),
    "minus sign": EUROPEAN.replace("-", "\N{MINUS SIGN}"),
    "thousands": MACHINE.replace("1250.5", '"1,250.5"').replace("-1500", '"-1,500"'),
    "thousands by points": EUROPEAN.replace("1250,5", "1.250,5").replace("-1500", "-1.500"),
    "thousands by spaces": EUROPEAN.replace("-1500", "-1\N{NARROW NO-BREAK SPACE}500"),
    "thousands by apostrophes": MACHINE.replace("1250.5", "1'250.5"),
    "split row": MACHINE.replace("new,1,-150\n", "new,0.5,-100\nusé,repair,new,0.5,-200\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_spreadsheets_save_them(name, tmp_path):
    path = tmp_path / "machine.csv"
    path.write_bytes(SAVED[name].encode())
    for source in path, io.BytesIO(SAVED[name].encode()), io.StringIO(SAVED[name]):
        assert_is_machine(jaxdp.read_csv(source))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "the table has no rows"),
        (MACHINE.replace("reward", "cost"), "no column for the reward .*'cost'.*negate costs"),
        (each_line(lambda line: line + ",prob"), r"\['probability', 'prob'\] could each be"),
        ("Title\n\n" + MACHINE.replace("600", "#DIV/0!"), "row 6: 'reward' is '#DIV/0!'"),
        (HEADER + "a,x,a,1,TRUE", "row 2: 'reward' is 'TRUE'; it must be a plain number"),
        (HEADER + "a,x,a,true,0\n\n", "row 2: 'probability' is 'true'"),
        (MACHINE.replace("600", ""), "row 4: 'reward' is empty"),
        (MACHINE.replace("600", "inf"), "row 4: 'reward' is inf; rewards must be finite"),
        (MACHINE.replace("600", "-1e60"), "row 4: .* finite in this precision"),
        (HEADER + 'a,x,a,1,"1,600"', "row 2: 'reward' is '1,600'.*decimal= or thousands="),
        (MACHINE.replace("600", '"1,60"'), "row 4: 'reward' is '1,60'; it must be a plain number"),
        (MACHINE.replace("600", "1,600"), "row 4: .*after the last column.*quotes"),
        (MACHINE.replace(".", ","), "row 2: .*after the last column"),
        (MACHINE.replace("0.625,600", "0,625,600,5"), "line 4"),
        (EUROPEAN.replace("1250,5", "1250.5"), "row 2: 'reward' is '1250.5'; it must be a plain"),
        (MACHINE.replace("0.625", "62.5"), "row 4: 'probability' is 62.5; it must be from 0 to 1"),
        (MACHINE.replace("0.625", "-0.625"), "row 4: 'probability' is -0.625"),
        (MACHINE.replace("0.625", "0.6"), "rows 4, 5: .* state 'usé', action 'run' sum to 0.975"),
        (MACHINE + "\nusé,repair,new,1,-150", "rows 6, 9: .* 'repair' sum to 2.*repeated"),
        (MACHINE.replace(",broken", ",brokn"), r"row 5: .*no rows.*terminal=\['brokn'\]"),
        (MACHINE.replace("-1500", "-inf"), "state 'broken' has no allowed action"),
        (MACHINE + "Total,,,4,-549", "row 8: 'next_state' is empty"),
        (HEADER + "1,1,1,1,0\n1,,1,1,0", "row 3: 'action' is empty"),
    ],
)
@pytest.mark.filterwarnings("ignore:Length of header")
def test_faults_name_the_cause_and_the_row(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(("mark", "separator"), [(".", ";"), (",", ";"), (",", "\t")])
def test_a_mark_that_could_set_off_thousands(mark, separator):
    text = (HEADER + "a,x,a,1,1_250\n").replace(",", separator).replace("1_", "1" + mark)
    with pytest.raises(ValueError, match=r"row 2: .*decimals or thousands; pass decimal="):
        read(text)
    assert read(text, decimal=mark).R[0, 0] == 1.25
    later = "".join(f"s{i};x;a;1;0\n" for i in range(200)) + f"b;x;a;1;0{mark}5\n"
    assert read(text + later.replace(";", separator)).R[0, 0] == 1.25


def test_thousands_where_nothing_else_shows_the_marks():
    assert read(HEADER + 'a,x,a,1,"1,600"', thousands=",").R[0, 0] == 1600
    assert read(HEADER + 'a,x,a,1,"1,600"', thousands=".").R[0, 0] == np.float32(1.6)
    assert read((HEADER + "a,x,a,1,1.250.000").replace(",", ";")).R[0, 0] == 1_250_000
    table = {"s": [0], "a": [0], "next": [0], "p": [1], "r": ["12,500"]}
    assert jaxdp.from_table(table, thousands=",").R[0, 0] == 12_500


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
def test_a_packed_file(suffix, tmp_path):
    pd.read_csv(io.StringIO(MACHINE)).to_csv(path := tmp_path / f"machine.csv{suffix}", index=False)
    assert_is_machine(jaxdp.read_csv(path))


def test_roles_in_an_index_or_in_two_rows_of_headers():
    frame = pd.read_csv(io.StringIO(MACHINE))
    keys = list(frame.columns[:3])
    for table in [
        frame.set_index(keys),
        frame.set_index("state"),
        frame.set_index(keys, drop=False),
        frame.groupby(keys, sort=False).agg({"probability": ["sum"], "reward": ["mean"]}),
    ]:
        assert_is_machine(jaxdp.from_table(table))


def test_bools_as_labels():
    table = {
        "s": [False] * 2,
        "a": ["try"] * 2,
        "next": [False, True],
        "p": [0.5] * 2,
        "r": [-1] * 2,
    }
    mdp = jaxdp.from_table(table, terminal=[True], terminal_value={True: 5})
    assert jaxdp.to_frame(mdp, jaxdp.solve(mdp, 1.0)).value.round(3).to_dict() == {
        False: 3,
        True: 5,
    }


def test_quoted_decimal_commas():
    text = each_line(lambda line: ",".join(f'"{c.replace(".", ",")}"' for c in line.split(",")))
    with pytest.raises(ValueError, match=r"row 2: 'probability' is '0,75'.*decimal=','"):
        read(text)
    assert_is_machine(read(text, decimal=","))


@pytest.mark.parametrize(("encoding", "row"), [("cp1252", 3), ("utf-16", 1)])
def test_other_encodings(tmp_path, encoding, row):
    path = tmp_path / "machine.csv"
    path.write_text(MACHINE, encoding)
    for source in path, io.BytesIO(path.read_bytes()):
        with pytest.raises(ValueError, match=f"row {row} is not utf-8 text.*encoding="):
            jaxdp.read_csv(source)
    assert_is_machine(jaxdp.read_csv(io.BytesIO(path.read_bytes()), encoding=encoding))
    assert_is_machine(jaxdp.read_csv(str(path), encoding=encoding))


def test_frames_mappings_and_named_columns():
    frame = pd.read_csv(io.StringIO(MACHINE))
    for given in frame, frame.to_dict("list"), frame.astype("category"), frame.convert_dtypes():
        assert_is_machine(jaxdp.from_table(given))
    assert_is_machine(jaxdp.from_table(frame.reindex([0, 1, 9, 2, 3, 4, 5])))
    renamed = frame.rename(columns={"state": "Ort", "reward": "p"}).assign(s=0, done="?")
    options = {"state": "ort", "reward": "p", "terminated": None}
    assert_is_machine(jaxdp.from_table(renamed, **options))
    assert_is_machine(read(renamed.to_csv(), **options))
    with pytest.raises(ValueError, match="no column 'run' among"):
        jaxdp.from_table(frame, batch="run")
    with pytest.raises(TypeError, match="unknown argument rewards="):
        jaxdp.from_table(frame, rewards="reward")


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (["3", "1", "2"], [3, 1, 2]),
        (["0", "-1", "1"], [0, -1, 1]),
        (["0", "3", "1"], [0, 3, 1]),
        (["0", "1000000000000", "-7"], [0, 10**12, -7]),
        (["9007199254740993", "9007199254740992", "1"], [2**53 + 1, 2**53, 1]),
        (["2.0", "1.0", "10.0"], [2, 1, 10]),
        (["0.5", "1.25", "0"], [0.5, 1.25, 0.0]),
        (["NA", "None", "nan"], None),
        (["7", "007", "07"], None),
        (["1.1", "1.10", "1"], None),
        (["1e3", "1000", "inf"], None),
        (["TRUE", "false", "=1+1"], None),
        (["1", "2", "end"], None),
    ],
)
def test_labels_are_kept(written, labels):
    labels = labels or written
    rows = [f"{s},{s},{written[i - 1]},1,{i}\n" for i, s in enumerate(written)]
    mdp = read(HEADER + "".join(rows))
    states, actions = jaxdp.labels(mdp)[:2]
    expected = labels if labels is written else sorted(labels)
    assert repr(states.tolist()) == repr(actions.tolist()) == repr(expected)
    for i, label in enumerate(labels):
        s = states.get_loc(label)
        assert mdp.R[s, s] == i
        assert states[int(mdp.P.successors[s, s, 0])] == labels[i - 1]


@pytest.mark.parametrize("late", ["007", "7.50", "end"])
def test_text_far_below_numbers_is_kept(late):
    written = [*map(str, range(9000)), late]
    mdp = read(HEADER + "".join(f"{s},0,{s},1,0\n" for s in written))
    assert jaxdp.labels(mdp).states.tolist() == written


def test_a_file_that_pandas_reads_in_pieces(tmp_path):
    S, path = 300_000, tmp_path / "ring.csv"
    rows = "".join(f"{s},0,{(s + 1) % S},1,{s % 7}.5\n" for s in range(S))
    ring = ('"A\nring"\n' + HEADER + rows).encode()
    path.write_bytes(ring)
    mdp = jaxdp.read_csv(path)
    assert_array_equal(mdp.R[:, 0], np.arange(S) % 7 + 0.5)
    assert_array_equal(mdp.P.successors.ravel(), (np.arange(S) + 1) % S)
    for last, message in [
        (b"0,1,0,1,TRUE", ": 'reward' is 'TRUE'"),
        (b"0,1,007,1,0", ": 'next_state' is '007'; that state has no rows"),
        (b"0,1,0,1,0,x", ": 'the cell after the last column' is 'x'"),
        (b"0,\xe9,0,1,0", " is not utf-8 text"),
    ]:
        path.write_bytes((HEADER + rows).encode() + last)
        with pytest.raises(ValueError, match=f"row {S + 2}{message}"):
            jaxdp.read_csv(path)


def test_labels_of_any_kind():
    mixed = jaxdp.from_table(table((0, 0, "1", 1, 0), (1, 0, "end", 1, 1)), terminal="end")
    assert jaxdp.labels(mixed).states.tolist() == [0, 1, "end"]
    cells = jaxdp.from_table(table(((0, 0), "up", (0, 1), 1, 0)), terminal=(0, 1))
    assert jaxdp.labels(cells).states.tolist() == [(0, 0), (0, 1)]
    assert_array_equal(cells.terminal, [False, True])


def test_labels_that_differ_only_in_case():
    with pytest.warns(UserWarning, match=r"'usé' \(row 3\) and 'Usé' \(row 6\) differ only in"):
        assert read(MACHINE.replace("usé,repair", "Usé,repair")).num_states == 4


def test_terminal_states():
    rows = [(1, "go", 2, 1, 1), (2, "go", 2, 0.5, 5)]
    for given, terminal in (rows, [2]), (rows[:1], 2), (rows[:1], True):
        mdp = jaxdp.from_table(table(*given), terminal=terminal)
        frame = jaxdp.to_frame(mdp, jaxdp.solve(mdp, 0.9))
        assert_allclose(frame.value[[1, 2]], [1, 0], atol=1e-6)
        assert frame.action.isna().tolist() == [False, True]
    for terminal in [0], ["2"], [False, True]:
        with pytest.raises(ValueError, match="which is not a state"):
            jaxdp.from_table(table(*rows), terminal=terminal)


def test_a_column_of_terminations():
    text = "s,a,next,p,r,done\n" + "a,x,a,0.333333,0,FALSE\n" * 2
    for last, states in ("a,x,a,0.333333,1,TRUE", ["a"]), ("a,x,b,0.333333,1,1", ["a", "b"]):
        mdp = read(text + last)
        frame = jaxdp.to_frame(mdp, jaxdp.solve(mdp, 0.9))
        assert frame.index.tolist() == states
        assert frame.value["a"] == pytest.approx(5 / 6, 1e-3)
    with pytest.raises(ValueError, match="row 4: 'done' is 'maybe'; write true or false"):
        read(text + "a,x,a,0.333333,1,maybe")


def shuffled_table(P, rewards, rng):
    """A row for each possible transition of a batch, with states from 1 and models from 10."""
    member, s, a, successor = places = np.nonzero(P)
    columns = s + 1, a, successor + 1, member + 10, P[places], rewards[places]
    names = "idstatefrom", "idaction", "idstateto", "idoutcome", "probability", "reward"
    return pd.DataFrame(dict(zip(names, columns, strict=True))).sample(frac=1, random_state=rng)


def random_batch(long_rows):
    """A batch read from a file, its R, and its optimal action values at gamma .9."""
    rng = np.random.default_rng(0)
    B, S, A = 3, 80, 2
    P = rng.random((B, S, A, S))
    dropped = rng.permuted(np.broadcast_to(np.arange(S), P.shape), axis=-1) >= 2
    dropped[[0, 2], [5, 9], 0] &= not long_rows
    P[dropped], P[1, :7, 1] = 0, 0
    P /= np.maximum(P.sum(-1, keepdims=True), 1e-30)
    rewards = rng.normal(size=P.shape)
    R, v = np.where(P.any(-1), (P * rewards).sum(-1), -np.inf), np.zeros((B, S))
    for _ in range(300):
        q = R + 0.9 * np.einsum("bsat,bt->bsa", P, v)
        v = q.max(-1)

    mdp = read(shuffled_table(P, rewards, rng).to_csv(index=False))
    sizes = [
        sum(x.size for x in jax.tree.leaves(part)) for part in (mdp, mdp.outcome_rewards, mdp.P)
    ]
    assert sizes[0] - sizes[1] < P.size / 8
    assert sizes[1] <= sizes[2] / 2  # a reward for each probability
    return mdp, R, q


@pytest.mark.parametrize("long_rows", [False, True])
def test_a_batch_agrees_with_numpy(precision, long_rows):
    mdp, R, q = random_batch(long_rows)
    found = jax.vmap(jaxdp.q_values, (0, 0, None))(mdp, q.max(-1), 0.9)
    tolerance = 1e-5 if precision == "float32" else 1e-11
    assert_allclose(mdp.R, R, rtol=0, atol=tolerance)
    assert_allclose(found, q, rtol=0, atol=tolerance)


def test_the_results_of_a_batch():
    mdp, R, q = random_batch(long_rows=True)
    v = q.max(-1)
    solution = jax.vmap(jaxdp.solve, (0, None))(mdp, 0.9).check()
    frame = jaxdp.to_frame(mdp, solution)
    assert frame.index.names == ["model", "state"]
    assert frame.index.tolist() == [(b + 10, s + 1) for b, s in np.ndindex(v.shape)]
    assert_allclose(frame.value, v.ravel(), rtol=0, atol=solution.error_bound.max() + 1e-11)
    assert frame.action.tolist() == q.argmax(-1).ravel().tolist()
    assert len(jaxdp.to_frame(mdp, solution, per_action=True)) == np.isfinite(R).sum()


def test_faults_in_a_batch_name_the_model():
    frame = table(("a", 0, "b", 1, 0), ("b", 0, "a", 1, 0), ("a", 0, "a", 1, 0))
    with pytest.raises(ValueError, match="model 'wet', state 'b' has no allowed action"):
        jaxdp.from_table(frame.assign(year=["dry", "dry", "wet"]), batch="year")
    frame = table(("a", 0, "a", 1, 0), ("a", 0, "a", 0.5, 0)).assign(idoutcome=[4, 5])
    with pytest.raises(ValueError, match=r"row 1: .* of model 5, state 'a', action 0 sum to 0\.5"):
        jaxdp.from_table(frame)


def test_actions_that_states_dont_share_take_no_room():
    S = 50_000
    here = np.repeat(np.arange(S), 2)
    there = (here + np.tile([1, 2], S)) % S
    columns = {"s": here, "a": there, "next": there, "p": 1, "r": np.tile([0, 1], S)}
    mdp = jaxdp.from_table(columns)
    assert mdp.R.shape == (S, 2)
    frame = jaxdp.to_frame(mdp, jaxdp.backward_induction(mdp, 1, first_only=True))
    assert_array_equal(frame.action, (np.arange(S) + 2) % S)


def test_results_under_the_labels():
    mdp = read(MACHINE)
    chain = np.array(MACHINE_P)[[0, 1, 2], [0, 1, 1]]
    v = np.linalg.solve(np.eye(3) - 0.9 * chain, [1250.5, -150, -1500])
    solution = jaxdp.solve(mdp, 0.9)
    frame = jaxdp.to_frame(pickle.loads(pickle.dumps(mdp)), solution)
    assert frame.action.to_dict() == {"new": "run", "usé": "repair", "broken": "repair"}
    assert_allclose(frame.value, v, rtol=0, atol=solution.error_bound)

    pairs = jaxdp.to_frame(mdp, solution, per_action=True)
    assert pairs.probability.to_dict() == {
        ("new", "run"): 1,
        ("usé", "run"): 0,
        ("usé", "repair"): 1,
        ("broken", "repair"): 1,
    }
    assert pairs.q["usé", "run"] == pytest.approx(-375 + 0.9 * v[1:] @ [0.625, 0.375], 1e-3)
    gain = jaxdp.to_frame(mdp, jaxdp.solve_average(mdp)).gain
    assert_allclose(gain, 0.8 * 1250.5 - 0.2 * 150, rtol=1e-3)


def test_results_over_time_and_over_a_sweep_with_a_failure():
    mdp = read(MACHINE)
    sweep = jax.vmap(lambda gamma: jaxdp.backward_induction(mdp, 2, gamma))
    frame = jaxdp.to_frame(mdp, sweep(np.array([0.5, 2.0])))
    assert frame.index.names == ["axis_0", "step", "state"]
    assert frame.loc[0, 0, "broken"].tolist() == [-1500 + 1250.5 / 2, "repair"]
    assert frame.loc[0, 1, "usé"].tolist() == [-150, "repair"]
    assert frame.action.loc[0, 2].isna().all()
    assert frame.loc[1].isna().all(axis=None)


def test_labels_are_not_structure():
    mdp, other = read(MACHINE), read(MACHINE.replace("new", "fresh"))
    assert jax.tree.structure(mdp) == jax.tree.structure(other)
    for lost in jax.jit(lambda mdp: mdp)(mdp), mdp.replace(R=2 * mdp.R):
        with pytest.raises(ValueError, match="this model has no labels"):
            jaxdp.labels(lost)
    with pytest.raises(ValueError, match="the solution has 3 states, but the model has 1"):
        jaxdp.to_frame(read(HEADER + "a,x,a,1,0"), jaxdp.solve(mdp, 0.9))


def test_a_column_of_numbers_says_nothing_of_the_marks_in_another():
    table = {"s": [0, 0], "a": [0, 0], "next": [0, 0], "p": [0.5, 0.5], "r": ["1,250", "2,500"]}
    with pytest.raises(ValueError, match="thousands="):
        jaxdp.from_table(table)
    assert jaxdp.from_table(table, thousands=",").R[0, 0] == 1875
