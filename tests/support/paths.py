"""Names the ways in which planned jobs move their matrices, so that a test can say which it covered."""

PATHS = {"broadcast", "streamed", "sum held", "sum in parts", "reducer works", "transposed"}


def paths_of(jobs):
    for job in jobs:
        if job.kind == "Transpose":
            yield "transposed"
        programs = job.arguments if isinstance(job.arguments, dict) else {}
        for program in (programs[phase] for phase in ("map", "reduce") if phase in programs):
            yield from ("broadcast" if whole["fits"] else "streamed" for whole in program["wholes"])
            yield from ("sum held" if s["fits"] else "sum in parts" for s in program["sums"] if s["cuts"])
        if programs.get("reduce", {}).get("steps"):
            yield "reducer works"
