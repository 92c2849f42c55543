import av
import numpy as np
import pytest

from robots.datasets.video import measure


@pytest.mark.parametrize("hidden", [0, 3, 5])
def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path, hidden):
    """As in a video that was trimmed without encoding it again."""
    with av.open(str(path := tmp_path / "trimmed.mp4"), "w") as container:
        stream = container.add_stream("h264", rate=10, width=32, height=32)
        for number in range(40):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 5 * number, np.uint8), format="rgb24")
            frame.pts = number - hidden
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        assert measure(path)[0] == len(list(container.decode(video=0))) == 40 - hidden
