import io

from fedquad_flwr.spreadsheets import write_rows


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_name_is_escaped_for_a_terminal_and_kept_for_a_program():
    for file, expected in ((Terminal(), "a\\x1b[2J,0.5\n"), (io.StringIO(), "a\x1b[2J,0.5\n")):
        write_rows(file, [("a\x1b[2J", 0.5)])
        assert file.getvalue() == expected
