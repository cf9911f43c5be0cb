from pathlib import Path

import pytest

from lpld.analysis.comparison import build_comparisons
from lpld.analysis.runs import StoredRun

LPLD = {"method.name": "lpld", "hpl.threshold": "auto", "ema.keep": 0.75, "lpl.tau_lc": 0.9, "weights": "a"}
IRG = LPLD | {"method.name": "irg", "method.terms.irg": 1.0, "hpl.threshold": 0.9, "ema.keep": 0.9}
SGD = {"optimizer._target_": "torch.optim.SGD", "optimizer.lr": 0.1}
ADAMW = {"optimizer._target_": "torch.optim.AdamW", "optimizer.lr": 0.01}


def create_run(config, *overrides):
    return StoredRun(Path(), config, None, overrides)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        pytest.param(
            [create_run(LPLD, "method=lpld"), create_run(IRG, "method=irg")], ["lpld", "irg"], id="implied"
        ),
        pytest.param(
            [create_run(LPLD), create_run(LPLD | {"ema.keep": 0.5}), create_run(IRG)],
            ["lpld ema.keep=0.75", "lpld ema.keep=0.5", "irg"],
            id="swept for one method",
        ),
        pytest.param(
            [
                create_run(LPLD | {"ema.keep": 0.5}, "ema.keep=0.5"),
                create_run(LPLD | {"ema.keep": 0.5}),
                create_run(IRG),
            ],
            ["lpld ema.keep=0.5", "irg"],
            id="typed in one run",
        ),
        pytest.param(
            [create_run(LPLD | {"lpl.tau_lc": 0.5}, "lpl=loose"), create_run(IRG)],
            ["lpld tau_lc=0.5", "irg"],
            id="typed as a group",
        ),
        pytest.param(
            [create_run(LPLD | {"ema.keep": 0.9}, "ema.keep=0.9"), create_run(IRG, "ema.keep=0.9")],
            ["lpld", "irg"],
            id="typed but constant",
        ),
        pytest.param(
            [create_run(LPLD), create_run(IRG | {"weights": "b"})],
            ["lpld weights=a", "irg weights=b"],
            id="independent of the method",
        ),
        pytest.param(
            [create_run(LPLD | SGD, "optimizer=sgd"), create_run(LPLD | ADAMW, "optimizer=adamw")],
            ["lpld optimizer=SGD", "lpld optimizer=AdamW"],
            id="named by its target",
        ),
    ],
)
def test_group_names_omit_settings_that_follow_from_a_config_group(runs, expected):
    (comparison,) = build_comparisons(runs)
    assert [group.name for group in comparison.groups] == expected
