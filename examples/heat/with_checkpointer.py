"""Heat diffusion, protected by a Checkpointer. It restarts on any number of ranks."""

import numpy as np
from mpi4py import MPI
from plate import Band, argument_parser

import relume


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--directory", default="runs/heat/{node}")
    parser.add_argument("--stop-file", help="save and leave once this file exists")
    parser.add_argument("--series", default="series.csv", help="gets the temperature below the hot edge, at each step")
    options = parser.parse_args()
    band = Band(MPI.COMM_WORLD, options.size)

    def new_grid() -> relume.Shard:
        return relume.Shard(np.zeros(band.shape), offset=(band.first_row, 0), shape=(options.size, options.size))

    # The grids swap roles, so they live in a container, which is read anew at each save.
    grids = {"current": new_grid(), "spare": new_grid()}
    with relume.Checkpointer(options.directory, every=options.every, stop_file=options.stop_file) as ckpt:
        ckpt.track(grids=grids, series=relume.Appended(options.series))
        for step in ckpt.steps(options.steps):
            band.advance(grids["current"].local, grids["spare"].local)
            grids["current"], grids["spare"] = grids["spare"], grids["current"]
            if band.comm.rank == 0:
                with open(options.series, "a") as series:
                    print(step, grids["current"].local[0, options.size // 2], sep=",", file=series)
            if step == options.crash_at:
                ckpt.wait()  # only so that the restart step is the same every time
                band.crash()

    band.write(grids["current"].local, options.output)


if __name__ == "__main__":
    main()
