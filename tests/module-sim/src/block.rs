//! A block of the caller's memory, whose fields are named by their offsets in bytes.

pub struct Block<'a>(&'a mut [u8]);

impl<'a> Block<'a> {
    /// # Safety
    /// `start` is null, or points to `size` bytes that nothing else uses meanwhile.
    pub unsafe fn at(start: *mut u8, size: usize) -> Block<'a> {
        if start.is_null() {
            Block(&mut [])
        } else {
            Block(unsafe { std::slice::from_raw_parts_mut(start, size) })
        }
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    fn field<const SIZE: usize>(&self, offset: usize) -> [u8; SIZE] {
        std::array::from_fn(|at| self.0[offset + at])
    }

    pub fn get(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.field(offset))
    }

    pub fn pointer(&self, offset: usize) -> *mut u8 {
        usize::from_ne_bytes(self.field(offset)) as *mut u8
    }

    pub fn put(&mut self, offset: usize, value: u32) {
        self.put_bytes(offset, &value.to_ne_bytes());
    }

    pub fn put_bytes(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    pub fn put_text(&mut self, offset: usize, text: &str) {
        self.put_bytes(offset, text.as_bytes());
        self.put_bytes(offset + text.len(), &[0]);
    }

    pub fn clear(&mut self) {
        self.0.fill(0);
    }
}
