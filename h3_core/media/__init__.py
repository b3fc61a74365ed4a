"""Reading images, video and audio files, and writing MP4. It runs in the caller."""
