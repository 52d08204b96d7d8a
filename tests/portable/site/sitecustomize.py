from tests.portable import remove_unportable_calls

remove_unportable_calls()
