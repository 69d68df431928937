# What a build needs. Each check stops make with one line, before anything is fetched or compiled.

.PHONY: need-headers need-plugin-folder need-library need-rpm-tools need-deb-tools

# slurm-sys/build.rs says the same to those who run cargo themselves.
get_headers = Install slurm-devel (RPM) or libslurm-dev (Debian) of Slurm 22.05 or later, or slurm-devel-ohpc \
	(OpenHPC), or set SLURM_PREFIX or SLURM_INCLUDE_DIR
no_headers = Slurm's headers are not in $(SLURM_INCLUDE_DIR). $(get_headers)
old_headers = Slurm's headers in $(SLURM_INCLUDE_DIR) are older than 22.05. $(get_headers)
headers_are_recent = $(shell test $$(($(or $(slurm_number),0))) -ge $$((0x160500)) && echo yes)

need-headers:
	@: $(if $(wildcard $(SLURM_INCLUDE_DIR)/slurm/spank.h),,$(error $(no_headers)))
	@: $(if $(headers_are_recent),,$(error $(old_headers)))

no_plugin_folder = It is not certain where the Slurm in $(slurm_root) looks for plugins. Set SLURM_PLUGIN_DIR (for \
	rpmbuild, slurm_plugin_dir) to a folder of the PluginDir that `scontrol show config` prints on the cluster
bad_plugin_folder = SLURM_PLUGIN_DIR is '$(SLURM_PLUGIN_DIR)'. Set SLURM_PLUGIN_DIR to one folder, by its full path

need-plugin-folder: need-headers
	@: $(if $(SLURM_PLUGIN_DIR),,$(error $(no_plugin_folder)))
	@: $(if $(filter /%,$(SLURM_PLUGIN_DIR)),,$(error $(bad_plugin_folder)))
	@: $(if $(findstring :,$(SLURM_PLUGIN_DIR)),$(error $(bad_plugin_folder)))

# A package requires Slurm's library by a number that no header gives, unless its Slurm is under a prefix.
libslurm = $(wildcard $(addprefix $(SLURM_INCLUDE_DIR)/../,lib*/libslurm.so lib/*/libslurm.so))
no_library = libslurm.so is not beside $(SLURM_INCLUDE_DIR). Install slurm-devel (RPM) or libslurm-dev (Debian), or \
	set SLURM_PREFIX if no package owns your Slurm

need-library: need-headers
	@: $(if $(filter-out /usr,$(SLURM_PREFIX))$(libslurm),,$(error $(no_library)))

need-rpm-tools:
	@: $(if $(shell command -v rpmbuild 2>/dev/null),,$(error rpmbuild is missing. Install rpm-build (RPM) or rpm (Debian)))

need-deb-tools:
	@: $(if $(shell command -v dpkg-deb 2>/dev/null),,$(error dpkg-deb is missing. Install dpkg-dev))

# $(need_rust) starts each recipe that leads to cargo. It is not a target, so `sudo make install` needs no Rust.
oldest_rust = $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
rust_release = $(word 2,$(shell $(CARGO) --version 2>/dev/null))
rust_is_recent = $(shell printf '%s\n' $(oldest_rust) $(rust_release) | sort --version-sort --check=quiet && echo yes)
get_rust = Install cargo $(oldest_rust) or later, from your distribution or with rustup
no_rust = $(CARGO) cannot be run. $(get_rust); sudo does not see a user's rustup, so run make without sudo first
old_rust = Rust $(rust_release) is too old. $(get_rust)
need_rust = $(if $(rust_release),,$(error $(no_rust)))$(if $(rust_is_recent),,$(error $(old_rust)))
