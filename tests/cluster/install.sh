#!/usr/bin/env bash
# Puts what the cluster tests need into one folder, and changes nothing outside it.
# A part that can't be had is left out, and its tests are then skipped.
set -uo pipefail
folder=$1

for mpi in openmpi mpich; do
  micromamba create --yes --quiet --prefix "$folder/$mpi" -c conda-forge $mpi gcc_linux-64 gfortran_linux-64 \
    || echo "Could not install $mpi with micromamba."
done

npm install --silent --ignore-scripts --prefix "$folder/azurite" azurite@3 @azure/storage-blob@12 \
  || echo "Could not install Azurite with npm."

unpack_debian_packages() (
  set -e
  mkdir -p "$folder"/{debian,apt/lists/partial,apt/cache} && cd "$folder/apt"
  apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --simulate --no-install-recommends "$@" | awk '/^Inst/ { print $2 }' \
    | xargs --no-run-if-empty "${apt[@]}" download
  find . -maxdepth 1 -name '*.deb' -exec dpkg --extract {} ../debian \;
  cd .. && rm -r apt
  for old in bin sbin lib; do
    [ ! -d debian/$old ] || cp -a debian/$old debian/usr/
  done
)
unpack_debian_packages slurmctld slurmd slurm-client munge openmpi-bin iproute2 \
  moosefs-master moosefs-chunkserver moosefs-client sshfs openssh-sftp-server socat s3fs
(($? == 0)) || echo "Could not unpack Debian's packages."
