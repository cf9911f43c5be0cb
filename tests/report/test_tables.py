from lpld.analysis.comparison import Mean
from lpld.report.tables import Column, Table


def test_each_format_escapes_its_special_characters():
    table = Table(
        [Column("a_b$c$"), Column("=1+1", "+.1f")], [["[<script>|\\", Mean(-1.25, 0.5)], ["@x\ny", None]]
    )
    assert table.to_csv().splitlines()[:2] == ["a_b$c$,'=1+1,'=1+1 sd", "[<script>|\\,-1.25,0.5"]
    assert table.to_markdown().splitlines() == [
        r"| a\_b\$c\$ | =1+1 |",
        "| :-- | --: |",
        r"| \[\<script\>\|\\ | -1.2 ± 0.5 |",
        "| @x y | – |",
    ]
    assert table.to_latex().splitlines()[3:7] == [
        r"a\_b\$c\$ & =1+1 \\",
        r"\midrule",
        r"{[}\textless{}script\textgreater{}\textbar{}\textbackslash{} & -1.2 $\pm$ 0.5 \\",
        r"@x y & -- \\",
    ]


def test_bars_share_their_origin():
    table = Table([Column("x", "+.1f", True), Column("y", "+.1f", True)], [[-1.0, Mean(3, None)]])
    assert [table.compute_bar(index, cell) for index, cell in enumerate(table.rows[0])] == [(0, 25), (25, 75)]
