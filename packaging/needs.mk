# What a build needs. Each check stops make with one line, before anything is fetched or compiled.

.PHONY: need-plugin-folder

no_plugin_folder = It is not certain where the Slurm in $(slurm_root) looks for plugins. Set SLURM_PLUGIN_DIR (for \
	rpmbuild, slurm_plugin_dir) to the PluginDir that `scontrol show config` prints on the cluster

need-plugin-folder:
	@: $(if $(SLURM_PLUGIN_DIR),,$(error $(no_plugin_folder)))
