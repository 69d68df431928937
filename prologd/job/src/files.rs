//! Files and folders that only their owner, root in production, can have written.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

/// Adds the path to an error, and keeps its kind.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Fails unless root or this process's own user owns the file, and nobody else can write it.
pub fn check_trusted(path: &Path, metadata: &Metadata) -> io::Result<()> {
    let own = || fs::metadata("/proc/self").is_ok_and(|me| me.uid() == metadata.uid());
    let (fault, fix) = if metadata.uid() != 0 && !own() {
        ("is not owned by root", "chown root")
    } else if metadata.mode() & 0o022 != 0 {
        ("can be written by others", "chmod go-w")
    } else {
        return Ok(());
    };
    Err(io::Error::new(
        ErrorKind::PermissionDenied,
        format!("{0} {fault}; run `{fix} {0}`", path.display()),
    ))
}

/// Makes the folder with `mode`, whatever the umask, or checks the one that is there.
pub fn ensure_dir(path: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(path) {
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(mode)).map_err(at(path)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            check_trusted(path, &fs::metadata(path).map_err(at(path))?)
        }
        Err(error) => Err(at(path)(error)),
    }
}

/// Opens a regular file. A named pipe in its place does not make this wait for a writer.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let opened = OpenOptions::new().read(true).custom_flags(flags).open(path);
    let file = opened.map_err(at(path))?;
    if !file.metadata().map_err(at(path))?.is_file() {
        return Err(io::Error::other(format!(
            "{} is not a regular file",
            path.display()
        )));
    }
    Ok(file)
}

/// Opens a file, and then checks it by its descriptor. A missing file is `None`.
pub fn open_trusted(path: &Path) -> io::Result<Option<File>> {
    let file = match open_regular(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    check_trusted(path, &file.metadata().map_err(at(path))?)?;
    Ok(Some(file))
}

pub fn read_trusted(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let Some(mut file) = open_trusted(path)? else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(at(path))?;
    Ok(Some(bytes))
}

/// Writes a draft beside `path`, and has `publish` give it that name.
fn write_whole(
    path: &Path,
    bytes: &[u8],
    mode: u32,
    publish: fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
    let mut draft = path.as_os_str().to_owned();
    draft.push(format!(".{}-{serial}.tmp", std::process::id()));
    let draft = Path::new(&draft);
    let write = || {
        let _ = fs::remove_file(draft);
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(draft)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(bytes)?;
        publish(draft, path)
    };
    write().map_err(|error| {
        let _ = fs::remove_file(draft);
        at(path)(error)
    })
}

/// Replaces a file so that a reader, or a crash, sees the old content or the new.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    write_whole(path, bytes, mode, |draft, path| fs::rename(draft, path))
}

/// As [`replace`], but fails if the file exists.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    write_whole(path, bytes, mode, |draft, path| {
        fs::hard_link(draft, path)?;
        fs::remove_file(draft)
    })
}
