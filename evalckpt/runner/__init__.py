"""Running an eval: what is left to do, and doing it.

`plan` decides, with no threads and no calls. `work` does one job, and is the same code for
plain tasks, async tasks and executors: a lane supplies the way to call and to wait. `schedule`
feeds the lanes from the calling thread. An output is in the log before it is scored, and no
task is called once the log has failed.
"""
