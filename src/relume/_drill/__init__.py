"""The drill: it kills and restarts a user's own script, and compares it with a run that was left alone.

1. `runner` orders five launches: two with no kill, one that is killed after a save, and two restarts.
2. `launch` runs each under `supervisor`, which ends every process that the command has started.
3. In those processes, `startup` installs `probe`, which sends the checkpoints to a scratch folder. After each step it
   adds the `checksums` of the tracked state and the script's `variables` to a `trace`, or halts for the kill.
   In a C or Fortran program, libcombined.so installs the probe.
4. `compare` finds the first step that differs. `causes` names the variables that a restart has lost, of those that
   the loop uses.
5. If nothing differs, `unreached` lists the steps, `landmarks` and `lines` that no restart met. `report` words it all.
6. `outputs` reads the job's own files after each launch, among them its `open_files`, for repeated and lost rows.
"""
