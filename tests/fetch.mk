# Fetches what the throwaway clusters need into CACHE, if it is not there yet. tests.mk runs this as root, and with -j,
# because each part keeps only one core busy. The host gets build tools, and neither Slurm nor qemu.

cluster := tests/cluster
drivers := driver-535 driver-550

# $(call from_conda_forge,FOLDER,PACKAGE) puts a package in FOLDER/files. Without micromamba it does nothing.
from_conda_forge = $(if $(shell command -v micromamba),test -e $(1)/complete || { rm -rf $(1) && \
	micromamba create --quiet --yes --root-prefix $(1)/downloads --prefix $(1)/files \
		--override-channels --channel conda-forge $(2) && touch $(1)/complete; })

# Without these two hierarchies of cgroup v1, each test with device limits runs in a virtual machine.
has_cgroup_v1 := $(and $(shell findmnt -n -t cgroup -O devices),$(shell findmnt -n -t cgroup -O freezer))

.SILENT:

for-demo: small-root-$(SLURM) $(drivers)
for-bench: root-$(SLURM) $(drivers)
for-core: root-24.11 $(drivers) lua-checker $(if $(has_cgroup_v1),,disk-24.11)
for-extra: builder disk-22.05 disk-26.05 disk-24.11 $(drivers) workflows el8-glibc apptainer
for-aarch64: disk-aarch64

# One apt at a time, so everything else waits for this.
host_packages := binutils debian-archive-keyring gcc libclang-dev mmdebstrap python3-venv
ifeq ($(filter for-demo for-bench,$(MAKECMDGOALS)),)
host_packages += dpkg-dev e2fsprogs git kmod lua-check rpm shellcheck
endif
host:
	$(cluster)/setup-host.sh $(host_packages)
	mkdir -p $(CACHE)

small-root-%: host
	$(cluster)/setup-root.sh $(CACHE) $* small

root-%: host
	$(cluster)/setup-root.sh $(CACHE) $* full

driver-%: host
	$(cluster)/setup-nvidia.sh $(CACHE) $*

emulator: host
	$(cluster)/setup-machine.sh emulator $(CACHE) $(shell uname -m)

disk-%: root-% emulator
	$(cluster)/setup-machine.sh disk $(CACHE) $*

disk-aarch64: host
	$(cluster)/setup-aarch64.sh $(CACHE)/aarch64
	$(cluster)/setup-machine.sh emulator $(CACHE)/aarch64 aarch64
	$(cluster)/setup-machine.sh disk $(CACHE)/aarch64 24.11

builder: host
	$(cluster)/builder.sh fetch $(CACHE)/builder

workflows: root-24.11
	$(cluster)/setup-workflows.sh $(CACHE)

lua-checker: host
	$(call from_conda_forge,$(CACHE)/lua-checker,lua-language-server=3.17.1)

apptainer: host
	$(call from_conda_forge,$(CACHE)/apptainer,apptainer=1.4.5)

# conda-forge's sysroot is EL8's own build of glibc.
el8-glibc: host
	$(call from_conda_forge,$(CACHE)/el8-glibc,sysroot_linux-$(subst x86_64,64,$(shell uname -m))=2.28)
