# Lightning callbacks, as NAME: {_target_: CLASS, ...}. They run after the EMA and the guard.
{}
