"""Shows the one node as JSON."""

from .site import Refusal, ask, print_json


def main(arguments):
    if "".join(arguments) not in ("-a-Fjson", "-Fjson-a"):
        raise Refusal(1, "this stand-in has only -a -F json")
    print_json("nodes", ask("nodes"))
