//! A file of JSON lines that is appended to, and now and then written anew.
//!
//! The first line has the format number. Appending keeps the writes small, and a crash can then cut
//! off only the last line. Every method blocks.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// No line that tagway writes is this long, and a damaged file must not take much memory.
const MAX_LINE_LEN: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
}

pub struct Journal {
    path: PathBuf,
    /// The file's length, if this process has read or written all of the file without a fault.
    intact_len: Option<u64>,
}

impl Journal {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            intact_len: None,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Hands each line that can be read to `each`. Fails if any other was met, apart from a last
    /// line that a crash has cut off.
    pub fn read<T: DeserializeOwned>(&mut self, mut each: impl FnMut(T)) -> io::Result<()> {
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => BufReader::new(opened?),
        };
        let mut line = Vec::new();
        let mut len = read_line(&mut file, &mut line)?;
        let Ok(Header { format }) = serde_json::from_slice(&line) else {
            return Err(io::Error::other("its first line has no format number"));
        };
        if format != FORMAT {
            let cause = format!("it has format {format}, and this tagway reads format {FORMAT}");
            return Err(io::Error::other(cause));
        }
        let (mut bad_lines, mut is_cut_off) = (0, !line.ends_with(b"\n"));
        while read_line(&mut file, &mut line)? > 0 {
            len += line.len();
            is_cut_off = !line.ends_with(b"\n");
            match serde_json::from_slice(&line) {
                Ok(item) => each(item),
                Err(_) if is_cut_off => {}
                Err(_) => bad_lines += 1,
            }
        }
        if bad_lines > 0 {
            let cause = format!("it is damaged in {bad_lines} of its lines");
            return Err(io::Error::other(cause));
        }
        self.intact_len = (!is_cut_off).then_some(len as u64);
        Ok(())
    }

    /// Whether the file is as this process left it, so that it can be appended to.
    pub fn is_intact(&self) -> bool {
        let len = fs::metadata(&self.path).map(|file| file.len());
        len.is_ok_and(|len| Some(len) == self.intact_len)
    }

    pub fn append(&mut self, items: impl Iterator<Item = impl Serialize>) -> io::Result<()> {
        self.intact_len = None;
        let file = OpenOptions::new().append(true).open(&self.path)?;
        write_lines(&file, items)?;
        self.intact_len = Some(file.metadata()?.len());
        Ok(())
    }

    /// Replaces the file whole or not at all.
    pub fn rewrite(&mut self, items: impl Iterator<Item = impl Serialize>) -> io::Result<()> {
        self.intact_len = None;
        let draft = self.path.with_extension("draft");
        let written = create_private(&draft).and_then(|file| {
            write_lines(&file, [Header { format: FORMAT }].iter())?;
            write_lines(&file, items)?;
            file.sync_all()?;
            fs::rename(&draft, &self.path)?;
            file.metadata()
        });
        let file = written.inspect_err(|_| {
            fs::remove_file(&draft).ok();
        })?;
        self.intact_len = Some(file.len());
        Ok(())
    }
}

/// Creates or empties a file that only tagway's user can read.
pub fn create_private(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600);
    options.open(path)
}

fn read_line(file: &mut BufReader<File>, line: &mut Vec<u8>) -> io::Result<usize> {
    line.clear();
    file.take(MAX_LINE_LEN).read_until(b'\n', line)
}

fn write_lines(file: &File, items: impl Iterator<Item = impl Serialize>) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(64 << 10, file);
    for item in items {
        serde_json::to_writer(&mut file, &item)?;
        file.write_all(b"\n")?;
    }
    file.flush()
}
