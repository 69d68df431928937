# shellcheck shell=sh
# Part of the packages' scripts, for RPM and dpkg: reads slurm.conf. These scripts cannot ask Slurm, which may be down,
# nor gpu-mode, which may be gone. None of their parts has a percent sign, which RPM would expand.

# Lists are split at line ends only, since a path may hold a space.
IFS='
'

# slurm_confs [SLURM_PREFIX]: prints each slurm.conf that this machine may be using.
slurm_confs() (
    if [ -f "${SLURM_CONF:-}" ]; then
        echo "$SLURM_CONF"
    fi
    if [ -n "${1:-}" ] && [ -f "$1/etc/slurm.conf" ]; then
        echo "$1/etc/slurm.conf"
        exit
    fi
    running=$(sed -n 's/.*"slurm_conf":"\([^"]*\)".*/\1/p' /run/gpu-mode/node.json 2>/dev/null)
    for conf in "$running" /usr/local/etc/slurm.conf /run/slurm/conf/slurm.conf /etc/slurm/slurm.conf; do
        if [ -f "$conf" ]; then
            echo "$conf"
        fi
    done | sort -u
)

# slurm_settings SLURM_CONF: prints "key=value" for each setting there and in what it includes, with the key in lower
# case, and "?=why" for whatever cannot be read or is not understood.
slurm_settings() {
    awk '
    function folder(path) {
        return sub(/\/[^\/]*$/, "", path) ? path : "."
    }

    function print_settings(line, file,    pair, key, value) {
        while (match(line, /^[ \t]*[A-Za-z0-9_.]+[ \t]*[-*+\/]?=[ \t]*("[^"]*"|[^ \t]*)/)) {
            pair = substr(line, 1, RLENGTH)
            line = substr(line, RLENGTH + 1)
            key = tolower(substr(pair, 1, index(pair, "=") - 1))
            gsub(/[^a-z0-9_.]/, "", key)
            value = substr(pair, index(pair, "=") + 1)
            gsub(/^[ \t]*"?|"$/, "", value)
            if (key == "clustername")
                cluster = tolower(value)
            print key "=" value
        }
        if (line ~ /[^ \t]/)
            print "?=\"" line "\" in " file " is not understood"
    }

    # A relative name is beside slurm.conf from Slurm 23.02, and beside the including file before that.
    function read_included(name, file, depth,    found) {
        if (cluster != "")
            gsub("\045c", cluster, name)
        if (name ~ /^\//)
            found = read_file(name, depth)
        else
            found = read_file(folder(ARGV[1]) "/" name, depth) + read_file(folder(file) "/" name, depth)
        if (!found)
            print "?=" name ", which " file " includes, cannot be read"
    }

    # Returns whether the file could be read.
    function read_file(file, depth,    status, part, line, words) {
        if (file in readable)
            return readable[file]
        if (depth > 10)
            return 0
        readable[file] = 1
        while ((status = (getline part < file)) > 0) {
            # An escaped backslash and an escaped # are put aside while comments and continuations are found.
            gsub(/\\\\/, "\001", part)
            gsub(/\\#/, "\002", part)
            gsub(/#.*|\r/, "", part)
            line = line part
            if (sub(/\\[ \t]*$/, "", line))
                continue
            gsub(/\\/, "", line)
            gsub("\001", "\\", line)
            gsub("\002", "#", line)
            if (split(line, words, " ") == 2 && tolower(words[1]) == "include")
                read_included(words[2], file, depth + 1)
            else
                print_settings(line, file)
            line = ""
        }
        print_settings(line, file)
        close(file)
        readable[file] = (status == 0)
        return readable[file]
    }

    BEGIN {
        if (!read_file(ARGV[1], 0))
            print "?=" ARGV[1] " cannot be read"
    }' "$1" || echo "?=awk failed on $1 or on a file that it includes"
}
