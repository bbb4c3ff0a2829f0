"Masks and ablation tables as spreadsheets save them."

from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mesa_lit.core import tables
from mesa_lit.core.errors import InputError
from mesa_lit.mesa.neuron_tables import Mask, read_ablation_table, read_mask

ROWS = [
    (seed, direction, neuron, (seed % 7 - neuron) / 8)
    for direction in ("collapsed_to_protected", "protected_to_collapsed")
    for seed in (10000, 10001)
    for neuron in range(3)
]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.permutations(ROWS),
    dialect=st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), (", ", ".")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from([[], ["Coûts, essai 3", ""], ["sep=;"]]),
    whole=st.sampled_from(["{}", "{:.1f}", "{:.3f}"]),
)
def test_spreadsheet_dialects_give_equal_tables(rows, dialect, encoding, newline, above, whole):
    separator, decimal = dialect
    cells = [
        [whole.format(seed), direction.upper(), whole.format(neuron), str(cost)]
        for seed, direction, neuron, cost in rows
    ]
    lines = [separator.join(cell.replace(".", decimal) for cell in row) for row in cells]
    header = separator.join(["Seed", "DIRECTION", "Neuron_Idx ", "Ablation Cost"])
    Path("t.csv").write_text(
        "\n".join([*above, header, *lines[:2], separator * 3, *lines[2:], "", ""]),
        encoding,
        newline=newline,
    )
    assert list(read_ablation_table("t.csv").itertuples(index=False, name=None)) == ROWS


@pytest.mark.parametrize(
    ("text", "neurons"),
    [
        ("neuron_idx\n17,0\n3,0\n", [3, 17]),
        ('rank,neuron_idx\n1,"1,000"\n2,17\n', [17, 1000]),
        ('neuron_idx,note\n1,"two\nlines, of text"\n2,form\x0cfeed\n', [1, 2]),
        ("neuron_idx;rank\n1.001;1\n5;2\n", [5, 1001]),
    ],
)
def test_mask_accepts_decimal_and_thousands_marks(text, neurons):
    Path("top-pc.csv").write_text(text)
    assert read_mask("top-pc.csv", 1024) == Mask(neurons, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("neuron_idx\n1\n256\n", "line 3: neuron_idx '256' is out of range"),
        ("neuron_idx\n-1\n", "line 2: neuron_idx '-1' is out of range"),
        ("title\nneuron_idx\n4\n\n4\n", "line 5: neuron_idx '4' is listed twice"),
        ("neuron_idx\n1.5\n", "line 2: neuron_idx '1.5' is not a whole number"),
        ("neuron_idx\n1\n#N/A\n", "line 3: neuron_idx '#N/A' is not a whole number"),
        ("neuron_idx\n\n", "no rows"),
        ("neuron\n1\n", "no header line"),
        ("direction,neuron_idx\npc,1\ncp,2\n", "line 3: direction 'cp' differs"),
        ("rank,neuron_idx\n1,2,3\n", "line 2 has 3 cells"),
        ('neuron_idx,note\n1,ok\n2,"strong\n3,x\n4,y\n', "line 3: a quotation mark is not closed"),
        ('neuron_idx,note\n1,"strong\n2,x\n3,5"\n', "line 2: a quotation mark is not closed"),
        ("PK\x03\x04...", "save the sheet as CSV"),
    ],
)
def test_invalid_mask_error_names_the_line(text, cause):
    Path("m.csv").write_text(text)
    with pytest.raises(InputError, match=f"m.csv: .*{cause}"):
        read_mask("m.csv", 256)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (ROWS[1:], "seed 10000, collapsed_to_protected, neuron 0 is missing"),
        ([*ROWS, ROWS[4]], "line 14: neuron_idx '1' is repeated"),
        ([(*ROWS[0][:3], None), *ROWS[1:]], "line 2: neuron_idx '0' has no ablation_cost"),
        ([(*ROWS[0][:3], "1,5"), *ROWS[1:]], "line 2: ablation_cost '1,5' has a comma"),
        ([*ROWS, (*ROWS[0][:2], 10**12, 0)], "on line 14"),
    ],
)
def test_invalid_table_error_names_the_line(rows, cause):
    pd.DataFrame(rows, columns=["seed", "direction", "neuron_idx", "ablation_cost"]).to_csv(
        "t.csv", index=False
    )
    with pytest.raises(InputError, match=cause):
        read_ablation_table("t.csv")


def test_oversized_table_is_refused_before_reading():
    with open("huge.csv", "wb") as file:
        file.truncate((tables.TABLE_LIMIT_MB + 1) * 2**20)
    with pytest.raises(InputError, match="over the limit"):
        read_mask("huge.csv", 256)
