def test_an_orm_is_hooked_when_the_program_imports_it_and_no_sooner(run, capfd):
    """The environment `sqlalchemy14` runs this on a version that gets no hooks."""
    program = run("orm_imported_late")
    assert program.hear() == []
    version, gold = program.hear()
    is_hooked = not version.startswith("1.")
    assert (gold, program.hear()) == (70 if is_hooked else 100, 40)
    program.finish()
    assert ("holds do not cover" in capfd.readouterr().err) is not is_hooked
