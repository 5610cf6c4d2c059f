"""`make record`: stores the programs and the signatures of new ops, and changes none that is stored already."""

from tests.programs import record
from tests.release import public_api

if __name__ == "__main__":
    record.add_missing()
    public_api.add_missing()
