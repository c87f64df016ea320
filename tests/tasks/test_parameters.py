"""What the options take on the command line."""

import luigi
import pytest
from luigi.cmdline_parser import CmdlineParser

from tasks.parameters import Switch


class Options(luigi.Task):
    unset = Switch()
    off = Switch(False)


def parsed(*arguments):
    with CmdlineParser.global_instance(["Options", *arguments]) as parser:
        return parser.get_task_obj()


def test_a_switch_that_is_left_out_has_its_default():
    task = parsed()
    assert (task.unset, task.off) == (None, False)


@pytest.mark.parametrize(("words", "value"), [([], True), (["true"], True), (["False"], False)])
def test_a_switch_stands_alone_or_takes_true_or_false(words, value):
    task = parsed("--unset", *words, "--off", *words)
    assert task.unset is value and task.off is value


def test_a_switch_refuses_any_other_word():
    with pytest.raises(SystemExit, match="^error: --off takes true or false, not 'no'.$"):
        parsed("--off", "no")
