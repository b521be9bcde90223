//! `Serialize` for what a folder holds.

use std::time::UNIX_EPOCH;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::inspect::{Contents, ObjectFile, Usage};

impl Serialize for Contents {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut out = serializer.serialize_struct("Contents", 4)?;
        out.serialize_field("objects", &self.objects)?;
        out.serialize_field("in_use", &self.in_use)?;
        out.serialize_field("garbage", &self.garbage)?;
        out.serialize_field("unproven", &self.unproven)?;
        out.end()
    }
}

/// What the header would say is none if it cannot be read.
impl Serialize for ObjectFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let header = self.header.as_ref();
        let written = header.and_then(|header| header.written.duration_since(UNIX_EPOCH).ok());
        let mut out = serializer.serialize_struct("ObjectFile", 7)?;
        out.serialize_field("key", &header.map(|header| &header.key))?;
        out.serialize_field("bytes", &header.map(|header| header.bytes))?;
        out.serialize_field("element_size", &header.map(|header| header.element_size))?;
        out.serialize_field("tag", &header.map(|header| &header.tag))?;
        out.serialize_field("written_unix_s", &written.map(|written| written.as_secs()))?;
        out.serialize_field("file", &self.path.to_string_lossy())?;
        out.serialize_field("error", &self.error.as_ref().map(ToString::to_string))?;
        out.end()
    }
}

impl Serialize for Usage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut out = serializer.serialize_struct("Usage", 3)?;
        out.serialize_field("sessions", &self.sessions)?;
        out.serialize_field("files", &self.files)?;
        out.serialize_field("bytes", &self.bytes)?;
        out.end()
    }
}
