"""What the options take on the command line."""

import luigi
import pytest
from luigi.cmdline_parser import CmdlineParser

from tasks.parameters import Location, Switch


class Options(luigi.Task):
    unset = Switch()
    off = Switch(False)
    data = Location()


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


@pytest.mark.parametrize("option", ["--data", "--Options-data"])
def test_an_input_that_is_given_twice_is_refused(option):
    with pytest.raises(SystemExit, match=f"^error: {option} is given twice, as a and as b. Give only one.$"):
        parsed(option, "a", "--off", f"{option}=b")


def test_the_same_input_may_be_repeated():
    task = parsed("--data", "/a", "--data", "/a")
    assert task.data == "/a"


def test_the_command_refuses_two_inputs_in_one_line(command, tmp_path):
    done = command("Transform", "--model", "a", "--model", "b", "--out", "run", succeeds=False)
    assert done.stderr == "error: --model is given twice, as a and as b. Give only one.\n"
    assert not (tmp_path / "run").exists()
