import logging

from hf_flashpipe.console import report


def test_a_report_is_printed_as_it_is_unless_its_logger_is_silenced(capsys, caplog):
    report("5% idle")
    with caplog.at_level(logging.WARNING, "hf_flashpipe.reports"):
        report("unwanted")
    assert capsys.readouterr().out == "5% idle\n"
