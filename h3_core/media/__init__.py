"""Pictures, video and sound as people bring them, turned into what H3's networks take."""
